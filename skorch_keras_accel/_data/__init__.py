"""Validation, splitting and whole-batch loading of the data that a Keras net is given."""

from .arrays import check_targets, check_weights, from_torch, leaves, map_arrays, named_arrays
from .datasets import Batched, BatchSharder, Block, Rows, as_dataset
from .integers import exact_limit
from .loading import Batch, Loader, Replacement, to_tensor
from .split import check_train_split
