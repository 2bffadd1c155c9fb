"""Weights that are cut up among the processes of a fit: which, how, and how a model uses them."""
