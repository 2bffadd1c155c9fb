"""Everything that knows Keras models: building, compiling, updating and storing them."""

from .._backend import select_torch_backend

select_torch_backend()
