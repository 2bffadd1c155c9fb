"""The steps of a `GRU` as one operator with a hand-written gradient, as torch has none for a CPU.

One step computes the following, where `x` has already been multiplied by the input kernel:

    from_state = state @ kernel + bias
    update     = sigmoid(x[update] + from_state[update])
    reset      = sigmoid(x[reset] + from_state[reset])
    candidate  = tanh(x[candidate] + reset * from_state[candidate])
    state      = update * state + (1 - update) * candidate

The three parts lie side by side on the last axis, in this order. `gates` holds `update`, `reset`
and `from_state[candidate]`, which is called the state term. `d_x` is the gradient for `x`.

A step takes five small operators forward and three backward. All else is done for all steps at
once. Time is the first axis. In a stack of nets, an axis of nets follows it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from ..._utils.types import Tensors
from .operands import read_variable


def run(cell: keras.Layer, x: Tensor, states: Tensors, mask: object) -> tuple[Tensor, Tensors]:
    """Run a `GRUCell` over a sequence, as `recurrent.RunCell` describes.

    The mask is not needed, since a GRU has no state besides its output.
    """
    projected = x.contiguous() @ read_variable(cell.kernel)
    recurrent_bias = projected.new_zeros(3 * cell.units)
    if cell.use_bias:
        input_bias, recurrent_bias = read_variable(cell.bias)
        projected = projected + input_bias

    recurrent_kernel = read_variable(cell.recurrent_kernel)
    outputs, _, _ = _gru(projected, states[0], recurrent_kernel, recurrent_bias)
    return outputs, []


@torch.library.custom_op("skorch_keras_accel::gru", mutates_args=())
def _gru(
    x: Tensor, initial_state: Tensor, kernel: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the outputs of all steps, and the gates and candidates that their gradient needs."""
    units = initial_state.shape[-1]
    add_product = _in_place_addmm(initial_state)
    outputs, gates, candidates = _empty_results(x, initial_state, kernel, bias)

    # The gates start with the terms that do not depend on the state.
    gates.copy_(bias.unsqueeze(-2))
    sigmoid_gates = gates[..., : 2 * units]
    sigmoid_gates.add_(x[..., : 2 * units])
    updates, resets, state_terms = gates.split(units, -1)
    x_terms = x[..., 2 * units :]

    # Iterating over a tensor makes the views of all its steps at once, which indexing would not.
    steps = zip(
        gates,
        sigmoid_gates,
        updates,
        resets,
        state_terms,
        x_terms,
        candidates,
        outputs,
        strict=True,
    )
    state = initial_state
    for gate, sigmoid_gate, update, reset, state_term, x_term, candidate, output in steps:
        add_product(gate, state, kernel)
        sigmoid_gate.sigmoid_()
        torch.addcmul(x_term, reset, state_term, out=candidate)
        candidate.tanh_()
        state = torch.lerp(candidate, state, update, out=output)
    return outputs, gates, candidates


@torch.library.custom_op("skorch_keras_accel::gru_backward", mutates_args=())
def _gru_backward(
    d_outputs: Tensor, previous_states: Tensor, gates: Tensor, candidates: Tensor, kernel: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradient for each argument of `_gru`, given the state before each step."""
    units = kernel.shape[-2]
    add_product = _in_place_addmm(kernel)
    updates, resets, state_terms = gates.split(units, -1)

    # `d_gates` and `d_candidates` start as the derivatives of a step's output, with respect to the
    # values before the activations. Multiplied by that output's gradient, they are gradients.
    d_gates = torch.empty_like(gates, memory_format=torch.contiguous_format)
    d_updates, d_resets, d_state_terms = d_gates.split(units, -1)
    d_candidates = torch.ops.aten.tanh_backward(1 - updates, candidates)
    sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
    sigmoid_backward(previous_states - candidates, updates, grad_input=d_updates)
    sigmoid_backward(d_candidates * state_terms, resets, grad_input=d_resets)
    torch.mul(d_candidates, resets, out=d_state_terms)

    # `d_states[t]` is the gradient for the state before step t. Each step adds its share to that.
    d_states = torch.cat([torch.zeros_like(d_outputs[:1]), d_outputs])
    d_states_after = d_states[1:]
    transposed_kernel = kernel.mT.contiguous()
    steps = zip(
        d_states[:-1],
        d_states_after,
        d_states_after.unsqueeze(-2),  # This view broadcasts over the three parts of the gates.
        d_gates,
        d_gates.unflatten(-1, (3, units)),
        updates,
        strict=True,
    )
    for d_before, d_after, d_after_per_part, d_gate, d_gate_parts, update in reversed(list(steps)):
        d_gate_parts.mul_(d_after_per_part)
        d_before.addcmul_(d_after, update)
        add_product(d_before, d_gate, transposed_kernel)

    state_rows = _steps_as_rows(previous_states)
    d_gate_rows = _steps_as_rows(d_gates)
    d_kernel = state_rows.mT @ d_gate_rows
    d_bias = d_gate_rows.sum(-2)

    # The gradient for x differs from `d_gates` only in its third part, so it reuses that memory.
    torch.mul(d_candidates, d_states_after, out=d_state_terms)
    d_x = d_gates
    d_initial_state = d_states[0].clone()
    return d_x, d_initial_state, d_kernel, d_bias


def _in_place_addmm(operand: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return the operator for `a += b @ c` on matrices, or on stacks of them like `operand`."""
    return Tensor.addmm_ if operand.ndim == 2 else Tensor.baddbmm_


def _steps_as_rows(sequence: Tensor) -> Tensor:
    """Merge the axes of time and of the batch. An axis of nets stays in front of them."""
    return sequence.movedim(0, -3).flatten(-3, -2)


# Autograd


def _save_for_backward(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    outputs, gates, candidates = output
    ctx.save_for_backward(*inputs, outputs, gates, candidates)
    ctx.mark_non_differentiable(gates, candidates)
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, d_outputs: Tensor | None, d_gates: None, d_candidates: None
) -> tuple[Tensor | None, ...]:
    x, initial_state, kernel, bias, outputs, gates, candidates = ctx.saved_tensors
    if d_outputs is None:
        return None, None, None, None

    if torch.is_grad_enabled():
        # The gradient will itself be differentiated, as in a gradient penalty.
        backward = torch.func.vjp(_differentiable_gru, x, initial_state, kernel, bias)[1]
        return backward(d_outputs)

    previous_states = torch.cat([initial_state[None], outputs[:-1]])
    return _gru_backward(d_outputs, previous_states, gates, candidates, kernel)


def _differentiable_gru(x: Tensor, state: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Compute the outputs of `_gru` with plain operators, which have derivatives of any order."""
    outputs = []
    for step in x:
        x_update, x_reset, x_term = step.chunk(3, 1)
        state_update, state_reset, state_term = (state @ kernel + bias).chunk(3, 1)
        reset = (x_reset + state_reset).sigmoid()
        candidate = (x_term + reset * state_term).tanh()
        update = (x_update + state_update).sigmoid()
        state = candidate.lerp(state, update)
        outputs.append(state)
    return torch.stack(outputs)


_gru.register_autograd(_backward, setup_context=_save_for_backward)


# The shapes of the results, for the compiler


def _empty_results(
    x: Tensor, initial_state: Tensor, kernel: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    states_shape = (len(x), *initial_state.shape)
    outputs = x.new_empty(states_shape)
    gates = x.new_empty(x.shape)
    candidates = x.new_empty(states_shape)
    return outputs, gates, candidates


def _empty_gradients(
    d_outputs: Tensor, previous_states: Tensor, gates: Tensor, candidates: Tensor, kernel: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_x = gates.new_empty(gates.shape)
    d_initial_state = gates.new_empty(previous_states.shape[1:])
    d_kernel = gates.new_empty(kernel.shape)
    d_bias = gates.new_empty(kernel.shape[-1:])
    return d_x, d_initial_state, d_kernel, d_bias


_gru.register_fake(_empty_results)
_gru_backward.register_fake(_empty_gradients)


# Stacks of nets


def _register_vmap(operator: Any, *, in_axes: tuple[int, ...], out_axes: tuple[int, ...]) -> None:
    """Let `vmap` call an operator once for all nets.

    `in_axes` says where the operator wants the axis of nets in each argument, and `out_axes` where
    that axis is in each result.
    """

    def call_stacked(info: Any, given_axes: Sequence[int | None], *tensors: Tensor) -> object:
        arguments = []
        for tensor, given_axis, wanted_axis in zip(tensors, given_axes, in_axes, strict=True):
            if given_axis is None:  # All nets share this tensor.
                tensor = tensor.expand(info.batch_size, *tensor.shape)
                given_axis = 0
            arguments.append(tensor.movedim(given_axis, wanted_axis))
        return operator(*arguments), out_axes

    operator.register_vmap(call_stacked)


# The axis of nets is 1 in a tensor that has an axis of time, and 0 in any other.
_register_vmap(_gru, in_axes=(1, 0, 0, 0), out_axes=(1, 1, 1))
_register_vmap(_gru_backward, in_axes=(1, 1, 1, 1, 0), out_axes=(1, 0, 0, 0))
