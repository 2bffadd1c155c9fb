"""Every use of another library's private API. tests/test_compat.py holds the contracts.

One module per library, so that the mixin can use some without importing Keras.
"""
