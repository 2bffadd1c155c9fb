"""Every use of another library's private API, each with a test of what it assumes.

There is one module per library, so that the mixin can use some without importing Keras.
"""
