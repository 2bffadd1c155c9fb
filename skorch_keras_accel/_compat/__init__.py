"""Every use of another library's private API, with its contract in tests/compat/test_compat.py.

There is one module per library, so that the mixin can use some without importing Keras.
"""
