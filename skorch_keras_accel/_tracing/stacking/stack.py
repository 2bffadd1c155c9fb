"""Makes the steps of several nets as one."""

import math
from collections.abc import Hashable, Iterator
from itertools import accumulate, compress

import torch

from ..._compat.torch import foreach_copy_
from ..._fit.savepoint import has_diverged
from ..._utils.devices import upload
from ..._utils.seeding import set_torch_state, torch_state
from ..._utils.tensors import total_norm
from ..._utils.types import Tensors
from ..codegen import Function
from .member import Member, PassResult
from .segments import Segment, segments_of
from .update import StackedUpdate, update_key


class Stack:
    """Copies of the tensors of members with an equal key, each with a first axis of nets.

    `train` changes only the copies, and gives each member the result of each pass. A net takes a
    result when its own fit has got that far. Only a net's own optimizer changes it before.

    Attributes
    ----------
    compiled_size
        With `compile=True`, the one number of nets for which the step is compiled.
    copies
        A stack for each of `Member.tensors`.
    written
        The positions of the copies that steps have changed, as they do batch-norm statistics.
    update
        The update of the copies. It is None in validation, and if the nets make their own updates.
    rows
        The inputs of each pass, with the rows of one net after those of another.
    random_states
        The state of each net's generator.
    """

    def __init__(self, members: list[Member], compiled_size: int) -> None:
        self.compiled_size = compiled_size
        self.members = _with_like_nets_adjacent(members)
        first = self.members[0]
        self.device = first.device

        self.update = None if first.fused is None else StackedUpdate(self.members)
        self.copies = self._stack_tensors()
        self.written = set(first.metric_positions)

        self.rows: list[Tensors] = []
        for index in range(len(first.passes)):
            rows_of_nets = [member.passes[index].rows for member in self.members]
            self.rows.append([torch.cat(parts) for parts in zip(*rows_of_nets, strict=True)])
        self.random_states: Tensors = []

    def _stack_tensors(self) -> Tensors:
        """Return a stack for each of `Member.tensors`. Those of the weights are the update's."""
        first = self.members[0]
        weights = {}
        if self.update is not None:
            weights = dict(zip(first.main.weight_positions, self.update.weights, strict=True))

        stacks = []
        for position in range(len(first.tensors)):
            if position in weights:
                stacks.append(weights[position])
            else:
                stacks.append(torch.stack([member.tensors[position] for member in self.members]))
        return stacks

    def train(self) -> None:
        """Make the members' passes, epoch by epoch, for as long as two nets have epochs left."""
        generator_before = torch_state(self.device)
        n_passes = len(self.rows)

        # The members are sorted by their number of epochs, so those that go on are the first ones.
        # A stack needs two nets, so it ends with the second one.
        n_shared_epochs = self.members[1].n_epochs
        for epoch in range(n_shared_epochs):
            members = [member for member in self.members if member.n_epochs > epoch]
            starts = [member.start_epoch(epoch) for member in members]
            self.random_states = [start.random_state for start in starts]

            for index in range(n_passes):
                # Only the first pass of an epoch is shuffled.
                orders = [start.order if index == 0 else None for start in starts]
                results = self._run_pass(members, index, orders)
                if not torch.equal(generator_before, torch_state(self.device)):
                    set_torch_state(generator_before, self.device)
                    raise RuntimeError("it draws random numbers that cannot be drawn net by net")

                for member, result in zip(members, results, strict=True):
                    has_all_earlier_results = len(member.results) == epoch * n_passes + index
                    if result is not None and has_all_earlier_results:
                        member.results.append(result)

    # One pass

    def _run_pass(
        self, members: list[Member], index: int, orders: list[torch.Tensor | None]
    ) -> list[PassResult | None]:
        """Return each net's result of a pass, or None for a net whose training has diverged."""
        for position in members[0].metric_positions:
            self.copies[position].zero_()

        results = [_empty_result(member, index) for member in members]
        row_numbers = self._row_numbers(members, index, orders)
        for segment in segments_of([member.stackable_chunks[index] for member in members]):
            batches = _batches(segment, self.rows[index], row_numbers)
            self._run_segment(segment, batches, results)

        is_training = results[0].chunks[0].is_training
        saved = self._save_values(results, is_training)
        for result, random_state in zip(results, self.random_states, strict=True):
            result.random_state = random_state
        if not is_training:
            return list(results)

        are_values_finite = math.isfinite(total_norm(saved))
        return [
            result
            if _has_finite_losses(result) and (are_values_finite or _stayed_finite(result))
            else None
            for result in results
        ]

    def _row_numbers(
        self, members: list[Member], index: int, orders: list[torch.Tensor | None]
    ) -> Tensors:
        """Return where each net finds its rows in the joined inputs, in the order of its steps."""
        counts = [len(member.passes[index].rows[0]) for member in members]
        offsets = accumulate(counts, initial=0)
        return [
            torch.arange(offset, offset + count) if order is None else order + offset
            for order, count, offset in zip(orders, counts, offsets, strict=False)
        ]

    def _run_segment(
        self, segment: Segment, batches: Iterator[Tensors], results: list[PassResult]
    ) -> None:
        """Make the steps of a segment, and add their losses and outputs to the nets' results."""
        nets = slice(segment.nets.start, segment.nets.stop)
        stackables = [cursor.stackable for cursor in segment.cursors]
        first = stackables[0]
        variables = [self.copies[position][nets] for position in first.variable_positions]
        constants = _stack_across_nets([stackable.step.constants for stackable in stackables])
        self.written.update(compress(first.variable_positions, first.chunk.replay.program.written))

        is_training = first.chunk.is_training
        fused = self.update.of_nets(segment.nets) if self.update and is_training else None
        wants_outputs = any(stackable.chunk.outputs is not None for stackable in stackables)
        n_weights = len(first.weight_positions)
        step = self._step_function(segment)

        losses = []
        outputs = []
        for inputs in batches:
            noise = self._draw_noise(segment)
            loss, *others = step(*inputs, *variables, *constants, *noise)
            if fused is not None:
                fused(others[:n_weights])
            elif is_training:
                self._update_in_nets(segment, others[:n_weights])
            losses.append(loss)
            if wants_outputs:
                outputs.append(others[n_weights:])

        losses_of_nets = torch.stack(losses, dim=1).flatten(1).tolist()
        for row, cursor in enumerate(segment.cursors):
            result = results[segment.nets[row]]
            result.losses[cursor.index_of_chunk] += losses_of_nets[row]
            for step_outputs in outputs:
                result.outputs[cursor.index_of_chunk].append([out[row] for out in step_outputs])

    def _step_function(self, segment: Segment) -> Function:
        """Return a segment's step. Compiling takes so long that it pays only for the main one."""
        cursor = segment.cursors[0]
        step = cursor.stackable.step
        is_main_step = cursor.stackable.chunk.is_training and cursor.index_of_chunk == 0
        if step.compiled is not None and is_main_step and len(segment.nets) == self.compiled_size:
            return step.compiled(self.compiled_size)
        return step.function

    def _draw_noise(self, segment: Segment) -> Tensors:
        """Make one step's random draws, each net's from its own stream, and stack them."""
        if not segment.cursors[0].stackable.step.draws:
            return []

        noise_of_nets = []
        generator_before = torch_state(self.device)
        try:
            for net, cursor in zip(segment.nets, segment.cursors, strict=True):
                set_torch_state(self.random_states[net], self.device)
                noise_of_nets.append([draw() for draw in cursor.stackable.step.draws])
                self.random_states[net] = torch_state(self.device)
        finally:
            set_torch_state(generator_before, self.device)
        return _stack_across_nets(noise_of_nets)

    def _update_in_nets(self, segment: Segment, gradients: Tensors) -> None:
        """Let each net's own optimizer make an update. It may read and change any tensor."""
        written = self._find_written()
        for row, cursor in enumerate(segment.cursors):
            net = segment.nets[row]
            tensors = self.members[net].tensors
            copies = [stack[net] for stack in self.copies]
            for index in written:
                tensors[index].copy_(copies[index])

            update = cursor.stackable.chunk.update
            assert update is not None
            update([gradient[row].contiguous() for gradient in gradients])
            foreach_copy_(copies, tensors)

    # The values after a pass

    def _find_written(self) -> set[int]:
        """Return `written`, with any buffers added that a kernel has changed without saying so."""
        for position, tensor in enumerate(self.members[0].tensors):
            if position not in self.written and not tensor.requires_grad:
                originals = torch.stack([member.tensors[position] for member in self.members])
                copies = self.copies[position]
                if not torch.allclose(copies, originals, rtol=0, atol=0, equal_nan=True):
                    self.written.add(position)
        return self.written

    def _save_values(self, results: list[PassResult], is_training: bool) -> Tensors:
        """Put the present values of all that a pass changes into its results. Return the stacks."""
        positions = set(self._find_written())
        if is_training:
            positions.update(self.members[0].main.weight_positions)

        saved = []
        for position in positions:
            saved.append(self.copies[position].clone())
            for member, result, value in zip(self.members, results, saved[-1], strict=False):
                result.tensors.append(member.tensors[position])
                result.values.append(value)

        if is_training and self.update is not None:
            saved += self.update.save_state(results)
        return saved


def _with_like_nets_adjacent(members: list[Member]) -> list[Member]:
    """Sort members so that those which can share a step or a kernel call are next to each other."""
    groups: dict[Hashable, list[Member]] = {}
    for member in members:
        key = None if member.fused is None else update_key(member.fused)
        groups.setdefault(key, []).append(member)
    by_update = [member for group in groups.values() for member in group]
    return sorted(by_update, key=Member.schedule, reverse=True)


def _stack_across_nets(tensors_of_nets: list[Tensors]) -> Tensors:
    """Turn a list of tensors for each net into one list of stacks."""
    return [torch.stack(tensors) for tensors in zip(*tensors_of_nets, strict=True)]


def _empty_result(member: Member, index: int) -> PassResult:
    chunks = member.passes[index].chunks
    return PassResult(
        chunks=chunks,
        losses=[[] for _ in chunks],
        outputs=[[] for _ in chunks],
        tensors=[],
        values=[],
        fused=member.fused if chunks[0].is_training else None,
        random_state=torch.empty(0),
    )


def _batches(segment: Segment, rows: Tensors, row_numbers: Tensors) -> Iterator[Tensors]:
    """Yield the inputs of each step of a segment, with an axis of nets and then one of rows."""
    size = segment.cursors[0].stackable.chunk.batch_size
    numbers_of_nets = []
    for net, cursor in zip(segment.nets, segment.cursors, strict=True):
        numbers = row_numbers[net].narrow(0, cursor.first_row, segment.n_steps * size)
        numbers_of_nets.append(numbers.view(segment.n_steps, size))

    shapes = [(len(segment.nets), size, *tensor.shape[1:]) for tensor in rows]
    for numbers in upload(torch.cat(numbers_of_nets, dim=1), rows[0].device):
        yield [
            tensor.index_select(0, numbers).view(shape)
            for tensor, shape in zip(rows, shapes, strict=True)
        ]


def _has_finite_losses(result: PassResult) -> bool:
    return math.isfinite(sum(map(sum, result.losses)))


def _stayed_finite(result: PassResult) -> bool:
    """Tell whether all values that were finite still are."""
    pairs = zip(result.tensors, result.values, strict=True)
    return not any(has_diverged(before=tensor, after=value) for tensor, value in pairs)
