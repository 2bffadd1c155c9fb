"""Validation, splitting and whole-batch loading of the data that a Keras net is given."""
