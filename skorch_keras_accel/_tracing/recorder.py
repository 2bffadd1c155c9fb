"""Records the ATen operators of a step while it really runs.

The step's Python runs exactly once, on real data, whatever the recorder finds. So a model that
turns out not to be replayable is unharmed: no counter has advanced twice, and no random number was
wasted. `make_fx` cannot promise that, because it raises in the middle of such a step.

Two torch modes work together. `_Recorder` sees each ATen operator and adds it to a graph.
`_EscapeWatch` sees each torch function, and notices values that reach Python without an operator.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.keras import generator_being_seeded, seeded_generator
from .._compat.torch import TorchDispatchMode, is_same_generator, tree_leaves, written_arguments
from .draws import Draw, describe_call, generator_state
from .recording import Memory, Recording, aten, layout_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: A step returns its output tensors and an output spec. The spec is plain data that describes the
#: outputs, such as which gradient belongs to which weight, and must hold for every replay.
RecordableStep = Callable[[], tuple[Sequence[torch.Tensor], Any]]

#: Operators whose result depends on the shape of their input, not on its values.
SHAPE_ONLY = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_zeros, aten.new_ones}
#: Operators that fill a new tensor with one number.
FILLS = {*SHAPE_ONLY, aten.full, aten.zeros, aten.ones, aten.new_full}
#: A fill of more values than this is repeated in each replay instead of being kept.
MOST_FILLED_VALUES = 2**16
#: The types of the arguments that a graph can hold as they are.
LITERALS = (
    type(None), bool, int, float, complex, str,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
#: Methods that move values out of a tensor, or into it, without calling an ATen operator.
ESCAPES = {
    torch.Tensor.numpy,
    torch.Tensor.tolist,
    torch.Tensor.__array__,
    torch.Tensor.__dlpack__,
    torch.Tensor.__repr__,
    torch.Tensor.__format__,
    torch.Tensor.data.__set__,  # type: ignore[attr-defined]
}
#: Functions that read the values of tensors in a list, again without calling an ATen operator.
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
INDEX_DTYPES = (torch.int32, torch.int64)
MASK_DTYPES = (torch.bool, torch.uint8)


def record(
    step: RecordableStep,
    inputs: Sequence[torch.Tensor],
    *,
    trusted: bool = False,
    limit: float = math.inf,
    detaches: bool = True,
) -> tuple[list[torch.Tensor], Any, Recording]:
    """Run a step once, and record its operators.

    Parameters
    ----------
    step
        The function to run. It takes no arguments, and reads `inputs` by itself.
    inputs
        The tensors that each replay will get anew, such as those of a batch.
    trusted
        Whether the step is known to take no values out of a tensor, so that the check is skipped.
    limit
        The recording is given up after this many operators. The step still runs to its end.
    detaches
        If False, the outputs are the step's very tensors, and keep their place in autograd's graph.

    Returns
    -------
    outputs
        The step's tensors. Each is contiguous, and shares no memory with a variable or another
        output.
    output_spec
        The step's description of its outputs.
    recording
        It can be replayed only if its `fallback_reason` is None.
    """
    recorder = _Recorder(inputs, limit)
    escape_watch = nullcontext() if trusted else _EscapeWatch(recorder)
    with escape_watch, recorder:
        outputs, output_spec = step()
        outputs = [recorder.as_output(tensor) if detaches else tensor for tensor in outputs]

    recording = recorder.recording
    if recording.fallback_reason is None:
        recording.graph.output([recorder.node_of(tensor) for tensor in outputs])
    return outputs, output_spec, recording


class _Recorder(TorchDispatchMode):
    """Runs each ATen operator and adds it to a graph, until something rules out a replay.

    Attributes
    ----------
    nodes
        The node that computes each tensor. Its keys are weak, so the step frees memory as usual.
    memories
        The `Memory` of each storage, also with weak keys.
    reads
        For each operator of the torch function in progress, the memories that the operator read.
    layer_generator
        The torch generator that Keras made last for a seeded layer's draw, and its node.
    draws
        The draws from torch's global generators, by the state that each draw started from.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], limit: float) -> None:
        super().__init__()
        self.recording = Recording()
        self.graph = self.recording.graph
        self.limit = limit
        self.n_operators = 0
        self.nodes: Any = WeakIdKeyDictionary()
        self.memories: Any = WeakIdKeyDictionary()
        self.reads: list[list[Memory]] = []
        self.layer_generator: tuple[torch.Generator, fx.Node] | None = None
        self.draws: dict[Hashable, Draw] = {}

        for tensor in inputs:
            self.memory_of(tensor)  # This registers the input's storage as external.
            self.bind(tensor, self.graph.placeholder("x"), varies=True)

    def refuse(self, reason: str) -> None:
        """Mark the recording as not replayable. The first reason is kept, and the step goes on."""
        if self.recording.fallback_reason is None:
            self.recording.fallback_reason = reason

    # Operators

    def __torch_dispatch__(self, op: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.n_operators += 1
        if self.n_operators > self.limit:
            self.refuse(f"too few steps are left to pay for recording over {self.limit} operators")
        if self.recording.fallback_reason is not None:
            return op(*args, **kwargs)

        if op is aten.lift_fresh.default:
            self.add_literal(args[0])
            return args[0]

        if op is aten._local_scalar_dense.default:  # This is the operator behind `.item()`.
            generator = generator_being_seeded()
            if generator is not None:
                self.add_layer_generator(generator, seed=args[0])
                return op(*args)

        if op is aten.set_.source_Storage and not self.memory_of(args[0]).external:
            # Before cuDNN runs a recurrent layer, torch measures its weights' storage in this way.
            # The tensor is forgotten, so any use of it but for its size rules out a replay.
            self.nodes.pop(args[0], None)
            return op(*args)

        return self.run_and_add(op, args, kwargs)

    def add_literal(self, tensor: torch.Tensor) -> None:
        """Record a tensor that the step has just made from Python or NumPy data.

        The step may go on to change the tensor in place, so the graph clones a copy of it.
        """
        value = tensor.clone()
        source = self.graph.placeholder("literal")
        source.meta.update(memory=Memory(varies=False), layout=layout_of(tensor))
        self.recording.captured[source] = value
        self.recording.constants[source] = value

        node = self.graph.call_function(aten.clone.default, (source,))
        self.bind(tensor, node, varies=False)

    def add_layer_generator(self, generator: torch.Generator, seed: torch.Tensor) -> None:
        """Record that Keras seeds a new torch generator from a layer's seed.

        This is the one case in which a varying value may reach Python: the graph repeats it.
        """
        node = self.graph.call_function(seeded_generator, (self.node_of(seed), generator.device))
        node.meta["memory"] = Memory(varies=True)
        self.layer_generator = (generator, node)
        self.reads.append([self.memory_of(seed)])

    def run_and_add(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run an ordinary operator, add it to the graph, and return its result."""
        node_args = tuple(self.as_argument(value) for value in args)
        node_kwargs = {name: self.as_argument(value) for name, value in kwargs.items()}
        state_before = generator_state(args, kwargs) if _is_random(op) else None

        result = op(*args, **kwargs)
        if self.recording.fallback_reason is not None:
            return result

        # An operator such as attention counts as random, but draws only if it has dropout.
        has_drawn = state_before is not None and state_before != generator_state(args, kwargs)
        if has_drawn and state_before in self.draws:
            self.add_repeated_draw(self.draws[state_before], op, args, kwargs, result)
            return result

        node = self.graph.call_function(op, node_args, node_kwargs)
        self.annotate(node, args, kwargs, result)
        if has_drawn:
            result_nodes = [self.nodes[tensor] for tensor in _tensors_in(result)]
            self.draws[state_before] = Draw(describe_call(op, args, kwargs), result_nodes)
        return result

    def annotate(self, node: fx.Node, args: Args, kwargs: Kwargs, result: object) -> None:
        """Work out what a new operator reads and writes, and whether its result varies."""
        op: Any = node.target
        node.meta["grad_mode"] = torch.is_grad_enabled()

        read = [source.meta["memory"] for source in node.all_input_nodes]
        self.reads.append(read)
        is_random = _is_random(op)
        reads_values = op.overloadpacket not in SHAPE_ONLY
        varies = is_random or (reads_values and any(memory.varies for memory in read))

        written = written_arguments(op, args, kwargs)
        for tensor in written:
            self.mark_written(tensor, varies=varies)
        node.meta["has_effect"] = is_random or bool(written) or result is None

        if varies and _shows_values_to_python(op, args, result):
            self.refuse(
                "its Python depends on the values in a tensor, as a data-dependent branch or shape "
                f"or keras.random without a seed does (through {op.overloadpacket.__name__})"
            )

        # A seeded dropout fills two tensors of its input's size, and again in each run of a
        # checkpoint. Keeping them all would take more memory than the checkpoints save.
        is_fill = op.overloadpacket in FILLS
        if is_fill and isinstance(result, torch.Tensor) and result.numel() > MOST_FILLED_VALUES:
            self.memory_of(result, if_new=Memory(varies=varies, is_large_fill=True))
        self.bind_result(result, node, varies=varies)

    def add_repeated_draw(
        self, first: Draw, op: Any, args: Args, kwargs: Kwargs, result: object
    ) -> None:
        """Record a draw from a rewound generator as a copy of what the first draw gave."""
        written = written_arguments(op, args, kwargs)
        is_in_place = len(written) == 1 and written[0] is result
        is_same_call = describe_call(op, args, kwargs) == first.call
        if not is_same_call or (written and not is_in_place):
            self.refuse("it sets torch's random generator back")
            return

        is_mask = op.overloadpacket in (aten.bernoulli, aten.bernoulli_)
        for source, tensor in zip(first.results, _tensors_in(result), strict=True):
            # The step may go on to change the first result, so the graph saves a copy at once.
            # For a dropout mask, one byte a value is enough.
            dtype = torch.bool if is_mask else tensor.dtype
            with self.graph.inserting_after(source):
                saved = self.add_copy(source, dtype)
            layout = source.meta["layout"]._replace(offset=0, dtype=dtype)
            saved.meta.update(memory=Memory(varies=True), layout=layout, device=tensor.device)

            if is_in_place:
                node = self.graph.call_function(aten.copy_.default, (self.node_of(tensor), saved))
                node.meta["has_effect"] = True
                self.mark_written(tensor, varies=True)
            else:
                node = self.add_copy(saved, tensor.dtype)
            self.bind(tensor, node, varies=True)

    def add_copy(self, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        return self.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})

    # Tensors

    def memory_of(self, tensor: torch.Tensor, if_new: Memory | None = None) -> Memory:
        """Return the `Memory` of a tensor's storage.

        A storage that has not been seen before gets `if_new`. By default it counts as external,
        since no recorded operator has made it.
        """
        is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        if is_subclass or tensor.layout is not torch.strided:
            self.refuse("it uses a sparse tensor or a tensor subclass")
            return Memory(varies=True)

        if if_new is None:
            if_new = Memory(varies=True, external=True)
        return self.memories.setdefault(tensor.untyped_storage(), if_new)

    def mark_written(self, tensor: torch.Tensor, *, varies: bool) -> None:
        """Record that the step changes a tensor in place, and whether the new values vary."""
        memory = self.memory_of(tensor)
        memory.written = True
        if varies:
            memory.varies = True

    def bind(self, tensor: torch.Tensor, node: fx.Node, *, varies: bool) -> None:
        """Record that `node` computes `tensor`."""
        memory = self.memory_of(tensor, if_new=Memory(varies=varies))
        node.meta.update(memory=memory, layout=layout_of(tensor), device=tensor.device)
        self.nodes[tensor] = node
        if not varies and not memory.varies and not memory.is_large_fill:
            self.recording.constants[node] = tensor

    def bind_result(self, result: object, node: fx.Node, *, varies: bool) -> None:
        """Bind each tensor in an operator's result, which may be a list or a tuple."""
        if isinstance(result, torch.Tensor):
            self.bind(result, node, varies=varies)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    item_node = self.graph.call_function(operator.getitem, (node, index))
                    self.bind_result(item, item_node, varies=varies)

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        """Return the node of a tensor. An unknown tensor becomes an argument of the graph."""
        if tensor not in self.nodes:
            if not self.memory_of(tensor).external:
                self.refuse("it makes a tensor in a way that no torch operator shows")
            node = self.graph.placeholder("captured")
            self.recording.captured[node] = tensor
            self.bind(tensor, node, varies=True)
        return self.nodes[tensor]

    def as_argument(self, value: object) -> Any:
        """Convert an operator's argument to its form in the graph."""
        if isinstance(value, torch.Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            return [self.as_argument(item) for item in value]

        if isinstance(value, torch.Generator):
            if self.layer_generator is not None:
                generator, node = self.layer_generator
                if is_same_generator(generator, value):
                    return node
            self.refuse("it draws from a seeded generator that no layer's SeedGenerator drives")
        elif not isinstance(value, LITERALS):
            self.refuse(f"it passes a {type(value).__name__} to a torch operator")
        return value

    def as_output(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor, or a copy if need be, that the step's caller may keep and change."""
        output = tensor.detach()
        memory = self.memory_of(output)
        if memory.external or memory.returned or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        self.memory_of(output).returned = True
        return output


def _tensors_in(nested: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _shows_values_to_python(op: Any, args: Args, result: object) -> bool:
    """Tell whether a tensor's values reach Python through an operator, as a number or a shape."""
    if op is aten.index.Tensor:
        # Only a boolean mask makes the shape of `x[indices]` depend on values.
        indices = args[1]
        return any(index is not None and index.dtype in MASK_DTYPES for index in indices)
    if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
        return True
    return isinstance(result, bool | int | float | complex) and op is not aten.is_same_size.default


class _EscapeWatch(torch.overrides.TorchFunctionMode):
    """Refuses a recording if values leave a tensor without an ATen operator, as in `.numpy()`."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, _: object, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self.recorder
        for tensor in _escaping_tensors(func, args):
            self.refuse_if_varying(recorder.memory_of(tensor), func)

        # Some functions, such as `tensor_split`, read sizes straight from a tensor's memory. The
        # sign of that is an integer argument which none of the function's operators reads.
        unread = set()
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.dtype in INDEX_DTYPES:
                unread.add(recorder.memory_of(value))

        recorder.reads.clear()
        result = func(*args, **kwargs)

        # A function that runs no operator, such as `size`, has not looked at any values.
        if recorder.reads:
            for memories in recorder.reads:
                unread.difference_update(memories)
            for memory in unread:
                self.refuse_if_varying(memory, func)
        return result

    def refuse_if_varying(self, memory: Memory, func: Any) -> None:
        if memory.varies:
            self.recorder.refuse(f"it takes values out of a tensor (through {func.__name__})")


def _escaping_tensors(func: object, args: Args) -> list[torch.Tensor]:
    """Return the arguments whose values a torch function is known to read without an operator."""
    if func in ESCAPES:
        return _tensors_in(args[:1])
    if func in CONSTRUCTORS:
        return _tensors_in([value for value in args if isinstance(value, list | tuple)])
    return []
