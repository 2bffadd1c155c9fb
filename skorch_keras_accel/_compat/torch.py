"""Private API of torch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

#: Like `no_grad`, but operators do not even pass through autograd's bookkeeping.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

#: Unlike `torch.set_grad_enabled`, this is a plain function, and so quick to call.
set_grad_mode = torch._C._set_grad_enabled

#: Attributes that `torch.compile` sets on the tensors that it has seen.
TENSOR_BOOKKEEPING = frozenset({"_dynamo_static_input_type"})
#: The key under which the state of a scheduler has the rates that it has set last.
LAST_RATES = "_last_lr"

#: The base class of torch's batch norms.
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

fused_adam = torch._fused_adam_
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_add = torch._foreach_add
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_sqrt_ = torch._foreach_sqrt_


def has_fused_optimizers(device: torch.device) -> bool:
    """Tell whether `fused_adam` and its like have kernels for a device."""
    return device.type in _get_fused_kernels_supported_devices()


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows whenever a tensor is changed in place."""
    return tensor._version


def mark_static(tensors: Sequence[torch.Tensor]) -> None:
    """Let a compiled function's CUDA graph change tensors where they are, instead of on copies."""
    from torch._dynamo import mark_static_address  # Slow to import.

    for tensor in tensors:
        mark_static_address(tensor, guard=False)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Like `torch.nn.functional.linear`, for a build of torch that has oneDNN."""
    # The operator asks for write access, though it only reads.
    weight = read_only(weight)
    bias = None if bias is None else read_only(bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def written_arguments(
    op: torch._ops.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    """Return the tensors that an ATen operator changes in place.

    Batch norm's running statistics are added by name, because the schemas of its kernels do not
    declare that they are updated.
    """
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)}
    given.update(kwargs)

    names = [
        argument.name
        for argument in declared
        if argument.alias_info and argument.alias_info.is_write
    ]
    is_training = given.get("training", given.get("train", True))
    if is_training and "backward" not in op.__name__:
        names += ["running_mean", "running_var"]

    written = [given.get(name) for name in names]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


@contextmanager
def quiet_vmap_fallback() -> Iterator[None]:
    """Let `vmap` loop over an operator that has no batched form, without writing to stderr."""
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)


def is_transforming() -> bool:
    """Tell whether `torch.func` or forward-mode autograd is at work, which not all kernels take."""
    has_duals = torch.autograd.forward_ad._current_level >= 0
    return has_duals or torch._C._are_functorch_transforms_active()


def group_timeout() -> timedelta:
    """Return the timeout of the default process group, which a new group would not inherit."""
    world: Any = torch.distributed.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def remove_reducer_hooks(module: torch.nn.parallel.DistributedDataParallel) -> None:
    """Take the wrapper's hooks off its parameters, which outlive it."""
    module._remove_autograd_hooks()


def softmax_axis(tensor: torch.Tensor) -> int | None:
    """Return the axis of the softmax that produced a tensor; None if autograd recorded none."""
    node: Any = tensor.grad_fn
    if node is None or node.name() != "SoftmaxBackward0":
        return None

    axis = node._saved_dim
    if axis >= 2**63:  # The axis is stored unsigned, so -1 comes as 2**64 - 1.
        axis -= 2**64
    return axis % tensor.ndim


def missing_compiler(device: torch.device) -> str | None:
    """Name what inductor lacks to compile for a device, if anything."""
    from torch._inductor import cpp_builder, exc  # Slow to import.
    from torch.utils._triton import has_triton

    if device.type == "cuda":
        return None if has_triton() else "Triton"
    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError):
        return "a C++ compiler"
    return None


def compile_for_cpu(
    module: torch.fx.GraphModule, example: Sequence[torch.Tensor], calls_from_cpp: bool
) -> Callable[..., list[torch.Tensor]]:
    """Compile a graph with inductor alone. The result checks nothing about its arguments."""
    from torch import _inductor  # Slow to import.

    # By default, inductor shares out even the smallest loops among threads.
    options = {"cpp_wrapper": calls_from_cpp, "size_asserts": False, "cpp.min_chunk_size": 2**15}
    return _inductor.compile(module, list(example), options)


def is_same_generator(first: Any, second: Any) -> bool:
    """Compare generators by their C++ object, since operators get a new Python wrapper."""
    return first._cdata == second._cdata


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Tell whether the backward pass calls any hook on a tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def global_module_hooks() -> list[object]:
    """Return the tables of the hooks that torch calls for every module."""
    module = torch.nn.modules.module
    return [
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_backward_pre_hooks,
        module._global_backward_hooks,
    ]


def call_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the forward and backward hooks that a call of a module runs, global ones too."""
    tables: list[Any] = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        *global_module_hooks(),
    ]
    return [hook for table in tables for hook in table.values()]


@contextmanager
def without_modes() -> Iterator[None]:
    """Hide a block's torch calls from function modes and dispatch modes, such as a recorder."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


#: The operators behind a GPU's recurrent layers. The compiler cannot work out their results: the
#: size of their workspace is known only to the library, and the gradients have no meta kernel.
GPU_RECURRENT_OPERATORS = {
    torch.ops.aten._cudnn_rnn.default,
    torch.ops.aten._cudnn_rnn_backward.default,
    torch.ops.aten.miopen_rnn.default,
    torch.ops.aten.miopen_rnn_backward.default,
}


def uncompiled(part: object) -> object:
    """Return the module inside a wrapper from `torch.compile`, and any other object as it is."""
    return getattr(part, "_orig_mod", part)


def uncompiled_name(name: str) -> str:
    """Return a key of a state dict without the prefix that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


# Copy-on-write memory

#: The first lazy clone of a tensor changes its storage, which two threads must not do at once.
_cloning_lock = threading.Lock()


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a detached copy that shares a tensor's memory until one of the two is written to.

    Return None for memory that torch has not allocated itself, such as NumPy's.
    """
    try:
        with _cloning_lock:
            return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has been part of a `lazy_clone`, and not been written to since."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_ordinary or tensor.layout is not torch.strided:
        return False
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def is_sole_user_of_memory(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor's memory has no other view, in torch or in NumPy."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # The other user is `storage`.


def memory_id(tensor: torch.Tensor) -> int:
    """Return a number that the views of one storage have in common.

    Unlike `data_ptr`, this leaves a lazy clone sharing its memory, and tells it from its original.
    """
    storage = tensor.untyped_storage()
    return storage._cdata if is_copy_on_write(tensor) else storage.data_ptr()


def read_only(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values for code that reads them by their address, as `numpy()` does.

    A lazy clone would get memory of its own from that. Nothing may write to the result.
    """
    if not is_copy_on_write(tensor):
        return tensor

    owner = torch._lazy_clone(tensor.detach())
    address = torch._C._data_address(owner)  # type: ignore[attr-defined]
    n_bytes = owner.untyped_storage().nbytes()
    storage: Any = torch._C._construct_storage_from_data_pointer(address, owner.device, n_bytes)
    storage.owner = owner  # This keeps the memory alive and unchanged.
    return owner.new_empty(0).set_(storage, owner.storage_offset(), owner.shape, owner.stride())


# Autograd's engine


def is_in_backward() -> bool:
    """Tell whether this thread runs a backward pass, as it does when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def call_after_backward(function: Callable[[], None]) -> None:
    """Have the backward pass that is in progress call a function as it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
