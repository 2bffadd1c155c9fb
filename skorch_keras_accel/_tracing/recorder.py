"""Records the ATen operators of a step while it really runs.

The step's Python runs exactly once, on real data, whatever the recorder finds. So a model that
turns out not to be replayable is unharmed: no counter has advanced twice, and no random number was
wasted. `make_fx` cannot promise that, because it raises in the middle of such a step.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.keras import generator_being_seeded, seeded_generator
from .._compat.torch import TorchDispatchMode, is_same_generator, tree_leaves, written_arguments
from .draws import Draw, generator_state, request_of

aten = torch.ops.aten
Args = tuple[Any, ...]
#: A step returns tensors and a note: plain data that describes them and holds for every replay.
Step = Callable[[], tuple[Sequence[torch.Tensor], Any]]

#: Operators whose result depends on the shape of their input, not on its values.
SHAPE_ONLY = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_zeros, aten.new_ones}
LITERALS = (
    *(type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
#: Methods that move values out of a tensor, or into it, without calling an ATen operator.
ESCAPES = {
    *(torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__dlpack__),
    *(torch.Tensor.__repr__, torch.Tensor.__format__, torch.Tensor.data.__set__),  # type: ignore[attr-defined]
}
INDEX_DTYPES = (torch.int32, torch.int64)
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype


@dataclass(eq=False)
class Memory:
    """What is known about one storage, and so about all tensors that are views of it.

    Attributes
    ----------
    live
        Its values may differ on the next step, as they come from data, variables or random draws.
    external
        It existed before the step.
    written
        The step changes it in place.
    returned
        The step returns it.
    """

    live: bool
    external: bool = False
    written: bool = False
    returned: bool = False


@dataclass
class Recording:
    """A graph from `(*inputs, *captured)` to the step's outputs.

    Attributes
    ----------
    captured
        Tensors that existed before the step, such as variables, and those made from Python data.
    constants
        Results that are the same on every step.
    fallback_reason
        Why a replay could differ from running the Python, or None if it could not.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    captured: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    constants: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    fallback_reason: str | None = None

    def variables(self) -> list[torch.Tensor]:
        """Return the tensors, other than its inputs, that existed before the step."""
        return [tensor for node, tensor in self.captured.items() if node not in self.constants]


def record(
    step: Step, inputs: Sequence[torch.Tensor], trusted: bool = False, limit: float = math.inf
) -> tuple[list[torch.Tensor], Any, Recording]:
    """Run a step that reads `inputs`, and return its outputs, its note and the recording.

    `step` returns tensors and a note, which is any plain data. Each output is made contiguous and
    shares no memory with a variable or another output. `trusted` skips the check for values that
    leave a tensor, for a step that is known not to read any. The recording is given up beyond
    `limit` operators.
    """
    recorder = _Recorder(inputs, limit)
    with nullcontext() if trusted else _EscapeWatch(recorder), recorder:
        outputs, note = step()
        owned = [recorder.own(output) for output in outputs]
    if recorder.recording.fallback_reason is None:
        recorder.recording.graph.output([recorder.node_of(output) for output in owned])
    return owned, note, recorder.recording


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


class _Recorder(TorchDispatchMode):
    """Runs each ATen operator and adds it to a graph, until something rules out a replay.

    Attributes
    ----------
    reads
        For each operator of the torch function in progress, the memories that it has read.
    seeded
        The generator that Keras has just made for a seeded layer's draw, and its node.
    draws
        The draws from torch's global generators, by the state that each started from.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], limit: float) -> None:
        super().__init__()
        self.recording, self.limit, self.n_operators = Recording(), limit, 0
        self.nodes: Any = WeakIdKeyDictionary()
        self.memories: Any = WeakIdKeyDictionary()
        self.reads: list[list[Memory]] = []
        self.seeded: tuple[torch.Generator, fx.Node] | None = None
        self.draws: dict[Hashable, Draw] = {}
        for tensor in inputs:
            self.memory_of(tensor)
            self.bind(tensor, self.recording.graph.placeholder("x"), live=True)

    def refuse(self, reason: str) -> None:
        """Mark the recording as not replayable. The first reason is kept, and the step goes on."""
        self.recording.fallback_reason = self.recording.fallback_reason or reason

    def memory_of(self, tensor: torch.Tensor, new: Memory | None = None) -> Memory:
        """Return the record of a tensor's storage. An unknown one gets `new`, or is external."""
        is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        if is_subclass or tensor.layout is not torch.strided:
            self.refuse("it uses a sparse tensor or a tensor subclass")
            return Memory(live=True)
        new = new or Memory(live=True, external=True)
        return self.memories.setdefault(tensor.untyped_storage(), new)

    def bind(self, tensor: torch.Tensor, node: fx.Node, live: bool) -> None:
        """Note that `node` computes `tensor`."""
        self.nodes[tensor] = node
        node.meta["memory"] = memory = self.memory_of(tensor, Memory(live))
        node.meta["layout"], node.meta["device"] = layout_of(tensor), tensor.device
        if not live and not memory.live:
            self.recording.constants[node] = tensor

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        """Return the node of a tensor. One not seen before becomes an argument of the graph."""
        if tensor not in self.nodes:
            if not self.memory_of(tensor).external:
                self.refuse("it makes a tensor in a way that no torch operator shows")
            node = self.recording.graph.placeholder("captured")
            self.recording.captured[node] = tensor
            self.bind(tensor, node, live=True)
        return self.nodes[tensor]

    def own(self, output: torch.Tensor) -> torch.Tensor:
        """Return a tensor that the caller may keep and change."""
        output = output.detach()
        memory = self.memory_of(output)
        if memory.external or memory.returned or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        self.memory_of(output).returned = True
        return output

    def argument(self, value: object) -> Any:
        """Convert an operator's argument to its form in the graph."""
        if isinstance(value, torch.Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        if isinstance(value, torch.Generator):
            if self.seeded is not None and is_same_generator(self.seeded[0], value):
                return self.seeded[1]
            self.refuse("it draws from a seeded generator that no layer's SeedGenerator drives")
        elif not isinstance(value, LITERALS):
            self.refuse(f"it passes a {type(value).__name__} to a torch operator")
        return value

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, self.n_operators = kwargs or {}, self.n_operators + 1
        if self.n_operators > self.limit:
            self.refuse(f"too few steps are left to pay for recording over {self.limit} operators")
        if self.recording.fallback_reason is not None:
            return op(*args, **kwargs)
        graph = self.recording.graph
        if op is aten.lift_fresh.default:  # A tensor made from Python or NumPy data.
            source = graph.placeholder("literal")
            source.meta.update(memory=Memory(live=False), layout=layout_of(args[0]))
            self.recording.captured[source] = self.recording.constants[source] = args[0].clone()
            self.bind(args[0], graph.call_function(aten.clone.default, (source,)), live=False)
            return args[0]
        if op is aten._local_scalar_dense.default and (generator := generator_being_seeded()):
            node = graph.call_function(seeded_generator, (self.node_of(args[0]), generator.device))
            node.meta["memory"], self.seeded = Memory(live=True), (generator, node)
            self.reads.append([self.memory_of(args[0])])
            return op(*args)

        if op is aten.set_.source_Storage and not self.memory_of(args[0]).external:
            # Before cuDNN runs a recurrent layer, torch measures its weights' storage in this way.
            # The tensor is forgotten, so any use of it but for its size rules out a replay.
            self.nodes.pop(args[0], None)
            return op(*args)

        arguments = tuple(map(self.argument, args))
        options = {name: self.argument(value) for name, value in kwargs.items()}
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        state = generator_state(args, kwargs) if is_random else None
        result = op(*args, **kwargs)
        if self.recording.fallback_reason is not None:
            return result
        # An operator such as attention counts as random, but draws only if it has dropout.
        has_drawn = state is not None and state != generator_state(args, kwargs)
        if has_drawn and state in self.draws:
            self.repeat_draw(self.draws[state], op, args, kwargs, result)
            return result

        node = graph.call_function(op, arguments, options)
        node.meta["grad_mode"] = torch.is_grad_enabled()
        self.reads.append([each.meta["memory"] for each in node.all_input_nodes])
        reads_live = any(memory.live for memory in self.reads[-1])
        live = is_random or (reads_live and op.overloadpacket not in SHAPE_ONLY)
        written = written_arguments(op, args, kwargs)
        for tensor in written:
            memory = self.memory_of(tensor)
            memory.written, memory.live = True, memory.live or live
        node.meta["has_effect"] = is_random or bool(written) or result is None
        if live and _depends_on_values(op, args, result):
            self.refuse(
                "its Python depends on the values in a tensor, as a data-dependent branch or shape "
                f"or keras.random without a seed does (through {op.overloadpacket.__name__})"
            )
        self.bind_result(result, node, live)
        if has_drawn:
            results = [self.nodes[tensor] for tensor in _tensors_in(result)]
            self.draws[state] = Draw(request_of(op, args, kwargs), results)
        return result

    def repeat_draw(self, first: Draw, op: Any, args: Args, kwargs: Any, result: object) -> None:
        """Record a draw from a rewound generator as a copy of what the first draw gave."""
        tensors = _tensors_in(result)
        written = written_arguments(op, args, kwargs)
        fills_result = len(written) == 1 and written[0] is result
        if request_of(op, args, kwargs) != first.request or (written and not fills_result):
            self.refuse("it sets torch's random generator back")
            return

        graph = self.recording.graph
        for source, tensor in zip(first.results, tensors, strict=True):
            # The step may go on to change the first result. A dropout mask needs one byte a value.
            is_mask = op.overloadpacket in (aten.bernoulli, aten.bernoulli_)
            dtype = torch.bool if is_mask else tensor.dtype
            with graph.inserting_after(source):
                kept = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
            layout = source.meta["layout"]._replace(offset=0, dtype=dtype)
            kept.meta.update(memory=Memory(live=True), layout=layout, device=tensor.device)

            if fills_result:
                node = graph.call_function(aten.copy_.default, (self.node_of(tensor), kept))
                node.meta["has_effect"] = True
                memory = self.memory_of(tensor)
                memory.written = memory.live = True
            else:
                node = graph.call_function(aten._to_copy.default, (kept,), {"dtype": tensor.dtype})
            self.bind(tensor, node, live=True)

    def bind_result(self, result: object, node: fx.Node, live: bool) -> None:
        if isinstance(result, torch.Tensor):
            self.bind(result, node, live)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    part = self.recording.graph.call_function(operator.getitem, (node, index))
                    self.bind_result(item, part, live)


def _tensors_in(result: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _depends_on_values(op: Any, args: Args, result: object) -> bool:
    """Tell whether values reach Python through an operator: as a number, or as a shape."""
    if op is aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
        return True
    return isinstance(result, bool | int | float | complex) and op is not aten.is_same_size.default


class _EscapeWatch(torch.overrides.TorchFunctionMode):
    """Refuses a recording if values leave a tensor without an ATen operator, as in `.numpy()`."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        read: Sequence[object] = ()
        if func in ESCAPES:
            read = args[:1]
        elif func in CONSTRUCTORS:
            read = tree_leaves([each for each in args if isinstance(each, list | tuple)])
        if any(isinstance(each, torch.Tensor) and recorder.memory_of(each).live for each in read):
            recorder.refuse(f"it takes values out of a tensor (through {func.__name__})")
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        indices = [recorder.memory_of(each) for each in given if each.dtype in INDEX_DTYPES]
        recorder.reads.clear()
        result = func(*args, **kwargs)
        # Some functions, such as `tensor_split`, read sizes straight from a tensor's memory.
        unread = set(indices).difference(*recorder.reads) if recorder.reads else ()
        if any(memory.live for memory in unread):
            recorder.refuse(f"it takes values out of a tensor (through {func.__name__})")
        return result
