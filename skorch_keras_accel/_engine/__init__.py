"""The step of a Keras net: run eagerly, or recorded once and replayed."""
