"""Small tools that know nothing of nets or of Keras."""
