"""Engines: the ways to compute a step. `base.py` has the interface."""
