"""The layers of `AccelerateMixin`, each a subclass of the one before and each with one job:

settings (device, precision, seed), copies (pickles), updates (one step), loop (the epochs),
saving (state files).
"""
