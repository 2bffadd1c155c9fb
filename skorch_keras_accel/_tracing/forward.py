"""Records a model's forward pass alone, so that autograd differentiates its replay.

A replay calls the same ATen operators as the model did, without Keras's Python between them. So
torch builds the graph that it would have built anyway, and the caller may do with the output what
it likes: register hooks, take second derivatives, or go backward twice.

That holds only if the operators decide the gradient. A model that works with autograd itself, as
`keras.ops.custom_gradient` does, is refused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import keras
import torch
from torch import fx

from .._compat.keras_calls import own_losses
from .._compat.scopes import has_saved_tensors_hooks
from .._compat.torch import GPU_RECURRENT_OPERATORS, version_of
from .._utils.introspection import THIS_PACKAGE
from .._utils.types import Tensors
from .codegen import as_differentiable_function
from .conditions import has_attributes
from .graph import Program, Replay, sort_arguments
from .output_spec import OutputSpec
from .recorder import RecordableStep, record
from .recording import Recording
from .simplify import fold_constants, prune

_PROPERTIES = vars(torch.Tensor.__base__)

#: The namespace of the operators that our kernels define.
KERNEL_NAMESPACE = THIS_PACKAGE
#: The torch functions and tensor attributes that read or change autograd's graph with no operator.
AUTOGRAD_CALLS = {
    torch.autograd.grad,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.Tensor.detach_,
    torch.detach_,
    torch.Tensor.register_hook,
    torch.Tensor.register_post_accumulate_grad_hook,
    torch.Tensor.requires_grad_,
    torch.Tensor.retain_grad,
    _PROPERTIES["requires_grad"].__set__,
    _PROPERTIES["grad"].__set__,
    _PROPERTIES["grad"].__get__,
    _PROPERTIES["grad_fn"].__get__,
    _PROPERTIES["is_leaf"].__get__,
}


class CallSpec(NamedTuple):
    """Describes the flat list of tensors that a call returns or leaves behind, by their positions.

    Attributes
    ----------
    output, n_outputs
        The nesting of the model's output, whose tensors come first, and their number.
    attributes
        What Keras has attached to a tensor, such as its mask: the tensor, the attribute's name, and
        its value, which may be None.
    losses
        The position of a layer in the model, and a tensor that the layer has given to `add_loss`.
    fallback_reason
        Why the call cannot be described in this way, or None if it can.
    """

    output: OutputSpec
    n_outputs: int
    attributes: list[tuple[int, str, int | None]]
    losses: list[tuple[int, int]]
    fallback_reason: str | None = None

    def restore(self, tensors: Tensors, layers: list[keras.Layer]) -> Any:
        """Leave behind what the call would have, and return the model's output."""
        for owner, name, value in self.attributes:
            setattr(tensors[owner], name, None if value is None else tensors[value])

        for layer in layers:
            own_losses(layer).clear()
        for layer_position, loss in self.losses:
            own_losses(layers[layer_position]).append(tensors[loss])
        return self.output.pack(tensors[: self.n_outputs])


def flatten_call(output: Any, layers: list[keras.Layer]) -> tuple[Tensors, CallSpec]:
    """Return the tensors of a call that has just given `output`, and their description."""
    tensors = keras.tree.flatten(output)
    spec = CallSpec(OutputSpec.of([], output), n_outputs=len(tensors), attributes=[], losses=[])
    if not all(map(torch.is_tensor, tensors)):
        return [], spec._replace(fallback_reason="the model returns more than tensors")

    for layer_position, layer in enumerate(layers):
        for loss in own_losses(layer):
            spec.losses.append((layer_position, len(tensors)))
            tensors.append(loss)

    # The list grows during this loop, since an attached tensor may have attributes too.
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    for owner, tensor in enumerate(tensors):
        for name, value in vars(tensor).items():
            if value is None:
                spec.attributes.append((owner, name, None))
                continue
            if not torch.is_tensor(value):
                return [], spec._replace(fallback_reason=f"an output has the attribute {name}")
            if id(value) not in positions:
                positions[id(value)] = len(tensors)
                tensors.append(value)
            spec.attributes.append((owner, name, positions[id(value)]))
    return tensors, spec


# Recording


def record_forward(
    step: RecordableStep, inputs: Sequence[torch.Tensor], *, limit: float
) -> tuple[Tensors, CallSpec, Recording]:
    """Like `record`, for a step that returns the result of `flatten_call`."""
    watch = _AutogradWatch()
    input_nodes = {tensor.grad_fn for tensor in inputs}

    def watched_step() -> tuple[Sequence[torch.Tensor], CallSpec]:
        with watch:
            return step()

    tensors, spec, recording = record(watched_step, inputs, limit=limit, detaches=False)
    operators = [node for node in recording.graph.nodes if node.op == "call_function"]
    kernel_calls = [node for node in operators if _is_kernel(node.target)]

    reasons = [recording.fallback_reason, spec.fallback_reason, watch.fallback_reason]
    if any(map(version_of, watch.data_aliases)):
        reasons.append("the model changes a tensor through its `data`")
    if any(map(has_attributes, inputs)):
        reasons.append("the model attaches something to its input")
    if _has_custom_backward(tensors, stop_at=input_nodes):
        reasons.append("the model has a backward function or a backward hook in Python")
    if any(node.target in GPU_RECURRENT_OPERATORS for node in operators):
        reasons.append("the model has a recurrent layer that runs in cuDNN")
    if len(kernel_calls) != len(watch.grad_modes_of_kernels):
        reasons.append("the model calls a kernel from inside another torch function")
    recording.fallback_reason = next(filter(None, reasons), None)

    if recording.fallback_reason is None:
        for node in cast("list[fx.Node]", recording.graph.output_node().args[0]):
            node.meta["memory"].returned = True
        for node, grad_mode in zip(kernel_calls, watch.grad_modes_of_kernels, strict=True):
            node.meta["grad_mode"] = grad_mode
    return tensors, spec, recording


class _AutogradWatch(torch.overrides.TorchFunctionMode):
    """Notices what a call does with autograd beside running operators.

    Attributes
    ----------
    grad_modes_of_kernels
        The grad mode in which each of our own operators was called. Torch turns gradients off for
        such an operator before the recorder sees it.
    data_aliases
        The results of `tensor.data`. The recorder takes that for `detach`, which is right unless
        the result is written to: autograd would notice that in a replay, and refuse to go backward.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fallback_reason: str | None = None
        self.grad_modes_of_kernels: list[bool] = []
        self.data_aliases: Tensors = []

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in AUTOGRAD_CALLS or kwargs.get("requires_grad"):
            self.fallback_reason = "the model works with autograd itself, such as through a hook"
        elif has_saved_tensors_hooks():
            self.fallback_reason = "the model has layers that run again in the backward pass"
        elif torch.is_inference_mode_enabled():
            self.fallback_reason = "the model uses torch.inference_mode"
        elif _is_kernel(func):
            self.grad_modes_of_kernels.append(torch.is_grad_enabled())

        result = func(*args, **kwargs)
        if func == _PROPERTIES["data"].__get__:
            self.data_aliases.append(result)
        return result


def _is_kernel(operator: object) -> bool:
    return getattr(operator, "namespace", None) == KERNEL_NAMESPACE


def _has_custom_backward(tensors: Tensors, stop_at: set[Any]) -> bool:
    """Tell whether autograd's graph has a node that calling the operators again would not make."""
    seen = {None, *stop_at}
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)

        is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
        is_custom = is_custom or "CppNode" in node.name()
        if is_custom and KERNEL_NAMESPACE not in node.name():
            return True
        pending += [earlier for earlier, _ in node.next_functions]
    return False


# Replaying


def assemble_forward(recording: Recording, spec: object, compile_options: object) -> Replay:
    """Like `assemble`, without its rewrites, which keep an operator's value but not its gradient.

    For example, they drop a `detach`, and overwrite tensors that the backward pass needs.
    """
    assert compile_options is None
    graph = recording.graph
    captured = recording.captured | fold_constants(recording)
    prune(graph, optional=captured)
    variables, constants = sort_arguments(graph, captured)

    program = Program(
        graph=graph,
        function=as_differentiable_function(graph),
        constants=[captured[node] for node in constants],
        written=[node.meta["memory"].written for node in variables],
        output_spec=spec,
        compile_options=None,
        uses_autograd=True,
    )
    return Replay(program, variables=[captured[node] for node in variables])
