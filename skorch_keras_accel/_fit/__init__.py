"""One fit: its context, its loop and its updates. Nothing here imports Keras."""
