"""Makes torch's recurrent operators on a GPU behave as they do on a CPU.

On a GPU they call cuDNN, which has two faults:

- Under autocast it computes in fp16 even if bf16 was asked for. No loss scale then keeps its
  gradients from vanishing. So the operator runs without autocast, unless fp16 was asked for.
- It has no second derivative, which a gradient penalty needs. `_TwiceDifferentiable` supplies one.

Torch's modules and Keras's layers call the operators deep inside their code, so a torch function
mode intercepts the calls.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import is_transforming, tree_flatten, tree_unflatten
from .._utils.modules import replaced

RECURRENT_OPERATORS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def call_safely(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call a function, whose recurrent operators get a second derivative and no unasked fp16."""
    with _InterceptRecurrentOperators():
        return function(*args, **kwargs)


def recurrent_modules(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return torch's recurrent layers in some modules, each once."""
    found: list[torch.nn.Module] = []
    for module in modules:
        for inner in module.modules():
            if isinstance(inner, torch.nn.RNNBase) and inner not in found:
                found.append(inner)
    return found


@contextmanager
def safe_forwards(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """In a block, run the `forward` of some modules through `call_safely`.

    The block must include the backward pass, in which a checkpointed module is called again.
    """
    with ExitStack() as undo:
        for module in modules:
            undo.enter_context(replaced(module, forward=partial(call_safely, module.forward)))
        yield


class _InterceptRecurrentOperators(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RECURRENT_OPERATORS and not args[0].is_cpu:
            return _run_operator(func, args, kwargs)
        return func(*args, **kwargs)


def _run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device_type = args[0].device.type
    has_autocast = torch.is_autocast_enabled(device_type)
    wants_fp16 = has_autocast and torch.get_autocast_dtype(device_type) == torch.float16

    # Autograd follows only tensors that are direct arguments, but the weights come in a list.
    leaves, structure = tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if _is_float_tensor(leaf)]
    call = _FlatCall(operator, leaves, structure, device_type=device_type, in_fp16=wants_fp16)

    if has_autocast and not wants_fp16:
        # The input may be in bf16, and without autocast all tensors must have one dtype.
        weights_dtype = tensors[-1].dtype
        tensors = [tensor.to(weights_dtype) for tensor in tensors]

    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # The only float argument is the dropout rate. A second run would draw another mask.
    has_dropout = any(isinstance(leaf, float) and leaf > 0 for leaf in leaves)
    if not needs_gradient or has_dropout or is_transforming():
        return call(*tensors)
    return _TwiceDifferentiable.apply(call, *tensors)


def _is_float_tensor(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class _FlatCall:
    """A call of a recurrent operator, as a function of its floating-point tensors alone.

    The object lives until the backward pass. So it keeps only the other arguments, and none of the
    tensors that activation checkpointing wants to free.
    """

    def __init__(
        self, operator: Any, leaves: list[Any], structure: Any, *, device_type: str, in_fp16: bool
    ) -> None:
        self.operator = operator
        self.structure = structure
        self.tensor_positions = [i for i, leaf in enumerate(leaves) if _is_float_tensor(leaf)]
        self.other_leaves = [None if _is_float_tensor(leaf) else leaf for leaf in leaves]
        self.device_type = device_type
        self.in_fp16 = in_fp16

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        leaves = list(self.other_leaves)
        for position, tensor in zip(self.tensor_positions, tensors, strict=True):
            leaves[position] = tensor
        args, kwargs = tree_unflatten(leaves, self.structure)

        with torch.autocast(self.device_type, torch.float16, enabled=self.in_fp16):
            return self.operator(*args, **kwargs)


class _TwiceDifferentiable(torch.autograd.Function):
    """A recurrent operator that uses cuDNN's gradient, unless that will itself be differentiated.

    Only the backward pass can know which case it is. So the forward pass runs cuDNN on detached
    inputs, which builds an inner graph that is apart from the model's. An ordinary backward pass
    goes through that graph. One with `create_graph=True` runs the operator again, without cuDNN.
    """

    @staticmethod
    def forward(ctx: Any, call: _FlatCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        inner_inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            inner_outputs = call(*inner_inputs)

        ctx.call = call
        # Saved tensors keep the inner graph alive, and are freed together with the model's graph.
        ctx.save_for_backward(*inputs, *inner_inputs, *inner_outputs)
        return tuple(output.detach() for output in inner_outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        needs_gradient = ctx.needs_input_grad[1:]  # The first argument is `call`.
        n_inputs = len(needs_gradient)
        saved = ctx.saved_tensors

        create_graph = torch.is_grad_enabled()  # Autograd sets this mode from `create_graph`.
        if create_graph:
            # One input may have been computed from another. With a view for each, a gradient does
            # not include the path through the other input, which autograd adds later itself.
            inputs = [tensor.view_as(tensor) for tensor in saved[:n_inputs]]
            with _without_cudnn():
                outputs = ctx.call(*inputs)
        else:  # These are the ends of the inner graph.
            inputs = saved[n_inputs : 2 * n_inputs]
            outputs = saved[2 * n_inputs :]

        positions = [position for position in range(n_inputs) if needs_gradient[position]]
        gradients = torch.autograd.grad(
            outputs,
            inputs=[inputs[position] for position in positions],
            grad_outputs=d_outputs,
            retain_graph=True,  # The user may run the backward pass more than once.
            create_graph=create_graph,
        )

        d_inputs: list[Tensor | None] = [None] * n_inputs
        for position, gradient in zip(positions, gradients, strict=True):
            d_inputs[position] = gradient
        return None, *d_inputs


@contextmanager
def _without_cudnn() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
