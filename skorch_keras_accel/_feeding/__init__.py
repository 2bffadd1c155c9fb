"""From the X and y of a Keras net to checked datasets, and from those to batches of tensors."""
