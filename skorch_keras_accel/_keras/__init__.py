"""A net's Keras model: building, compiling, calling, updating and changing it."""

from .._backend import select_torch_backend

select_torch_backend()
