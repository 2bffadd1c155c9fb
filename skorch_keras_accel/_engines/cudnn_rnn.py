"""Makes torch's recurrent operators on a GPU behave as they do on a CPU.

They call cuDNN there. Under autocast, that computes in fp16 even if bf16 was asked for, although no
loss scale then keeps its gradients from vanishing. It also has no second derivative.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import is_transforming, tree_flatten, tree_unflatten
from .._utils.modules import replaced

OPERATORS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}

#: A call of one of the operators, as a function of its floating-point tensors.
Run = Callable[..., Sequence[Tensor]]


def call_safely(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call a function, whose recurrent operators get a second derivative and no unasked fp16."""
    with _Intercepting():
        return function(*args, **kwargs)


def recurrent_modules(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return torch's recurrent layers in some modules, each once."""
    found = dict.fromkeys(inner for module in modules for inner in module.modules())
    return [module for module in found if isinstance(module, torch.nn.RNNBase)]


@contextmanager
def called_safely(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """In a block, run some modules through `call_safely`.

    The block must include the backward pass, in which a checkpointed module is called again.
    """
    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(replaced(module, forward=partial(call_safely, module.forward)))
        yield


class _Intercepting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func not in OPERATORS or args[0].is_cpu:
            return func(*args, **kwargs or {})
        return _call(func, args, kwargs or {})


def _call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    positions = [index for index, leaf in enumerate(leaves) if _is_float_tensor(leaf)]
    tensors = [leaves[position] for position in positions]
    # `run` lives until the backward pass, and must not keep what a checkpoint wants to free.
    options = [None if _is_float_tensor(leaf) else leaf for leaf in leaves]

    device_type = args[0].device.type
    has_autocast = torch.is_autocast_enabled(device_type)
    wants_fp16 = has_autocast and torch.get_autocast_dtype(device_type) == torch.float16
    if has_autocast and not wants_fp16:
        weights_dtype = tensors[-1].dtype
        tensors = [tensor.to(weights_dtype) for tensor in tensors]

    def run(*given: Tensor) -> Sequence[Tensor]:
        arguments = list(options)
        for position, tensor in zip(positions, given, strict=True):
            arguments[position] = tensor
        args, kwargs = tree_unflatten(arguments, structure)
        with torch.autocast(device_type, torch.float16, enabled=wants_fp16):
            return operator(*args, **kwargs)

    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # The only float among the options is the dropout rate. A second run would draw another mask.
    has_dropout = any(isinstance(option, float) and option > 0 for option in options)
    if not needs_gradient or has_dropout or is_transforming():
        return run(*tensors)
    return _TwiceDifferentiable.apply(run, *tensors)


def _is_float_tensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class _TwiceDifferentiable(torch.autograd.Function):
    """Takes cuDNN's gradient, unless that will itself be differentiated, as in a penalty.

    Only the backward pass can know that. It then runs the operator again, without cuDNN.
    """

    @staticmethod
    def forward(ctx: Any, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with torch.enable_grad():
            outputs = run(*inputs)
        ctx.run = run
        # Saved tensors keep their graph, and are freed with the outer one.
        ctx.save_for_backward(*tensors, *inputs, *outputs)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        is_needed = ctx.needs_input_grad[1:]
        count = len(is_needed)
        saved = ctx.saved_tensors
        is_differentiated = torch.is_grad_enabled()
        if is_differentiated:
            # Through views, arguments that depend on each other get their own gradients only.
            inputs = [tensor.view_as(tensor) for tensor in saved[:count]]
            with _without_cudnn():
                outputs = ctx.run(*inputs)
        else:
            inputs = saved[count : 2 * count]
            outputs = saved[2 * count :]

        wanted = [tensor for tensor, needed in zip(inputs, is_needed, strict=True) if needed]
        gradients = torch.autograd.grad(
            outputs, wanted, d_outputs, retain_graph=True, create_graph=is_differentiated
        )
        remaining = iter(gradients)
        return None, *(next(remaining) if needed else None for needed in is_needed)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
