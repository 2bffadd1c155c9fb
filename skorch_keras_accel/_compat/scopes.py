"""Private API of torch and Keras that shows which scopes the caller of a model has entered."""

import torch
from keras.src.backend.common import global_state

#: Hides a block's torch calls from function modes, each of which slows every call down.
without_function_modes = torch._C.DisableTorchFunction


def function_modes() -> list[torch.overrides.TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_saved_tensors_hooks() -> bool:
    """Tell whether something, such as a checkpoint, intercepts the tensors that autograd saves."""
    autograd: object = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


def in_keras_scope() -> bool:
    """Tell whether a layer's call, a `StatelessScope` or a scope that casts variables is open."""
    names = ("current_call_ctx", "stateless_scope", "autocast_scope")
    return any(global_state.get_global_attribute(name) is not None for name in names)
