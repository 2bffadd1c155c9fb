"""The layers of `AccelerateMixin`, each a subclass of the one before and each with one job:

settings (device, precision, seed), copies (pickles), updates (one step), loop (the epochs),
ranks (several processes), saving (state files), reporting (trackers, HTML), workers (starting
processes).
"""
