"""Turns Keras models and other Keras objects into plain data, and back."""
