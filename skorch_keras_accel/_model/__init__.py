"""The Keras model of a net: what is known of it, how it is built, and how a fit gets at it."""
