"""The steps of a `GRU` as one operator with a hand-written gradient, as torch has none for a CPU.

A step takes five small operators forward and three backward. All else is done for all steps at
once. Time is the first axis. In a stack of nets, an axis of nets follows it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from ..._utils.types import Tensors
from .operands import value


def run(cell: keras.Layer, x: Tensor, states: Tensors, _: object) -> tuple[Tensor, Tensors]:
    projected = x.contiguous() @ value(cell.kernel)
    recurrent_bias = projected.new_zeros(3 * cell.units)
    if cell.use_bias:
        bias, recurrent_bias = value(cell.bias)
        projected = projected + bias
    return _steps(projected, states[0], value(cell.recurrent_kernel), recurrent_bias)[0], []


@torch.library.custom_op("skorch_keras_accel::gru", mutates_args=())
def _steps(x: Tensor, first: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each step's output, its gates and its candidate state, given its projected input.

    The gates are the update gate, the reset gate, and the state's share in the candidate.
    """
    units, add_product = first.shape[-1], _add_product(first)
    outputs, gates, candidates = _results(x, first)
    gates.copy_(bias.unsqueeze(-2))
    sigmoids = gates[..., : 2 * units].add_(x[..., : 2 * units])
    columns = gates, sigmoids, *gates.split(units, -1), x[..., 2 * units :], candidates, outputs
    state = first
    for gate, both, update, reset, from_state, from_x, new, output in zip(*columns, strict=True):
        add_product(gate, state, kernel)
        both.sigmoid_()
        torch.addcmul(from_x, reset, from_state, out=new).tanh_()
        state = torch.lerp(new, state, update, out=output)
    return outputs, gates, candidates


@torch.library.custom_op("skorch_keras_accel::gru_backward", mutates_args=())
def _gradients(
    d_outputs: Tensor, previous: Tensor, gates: Tensor, candidates: Tensor, kernel: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradient for each argument of `_steps`. `previous` is each step's first state."""
    units, add_product = kernel.shape[-2], _add_product(kernel)
    update, reset, from_state = gates.split(units, -1)
    # These start as the derivatives of a step's output, and are multiplied by its gradient.
    d_gates = torch.empty_like(gates, memory_format=torch.contiguous_format)
    d_update, d_reset, d_from_state = d_gates.split(units, -1)
    d_candidates = torch.ops.aten.tanh_backward(1 - update, candidates)
    through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input
    through_sigmoid(previous - candidates, update, grad_input=d_update)
    through_sigmoid(d_candidates * from_state, reset, grad_input=d_reset)
    torch.mul(d_candidates, reset, out=d_from_state)

    d_states = torch.cat([torch.zeros_like(d_outputs[:1]), d_outputs])
    transposed, by_gate = kernel.mT.contiguous(), d_gates.unflatten(-1, (3, units))
    columns = d_states[:-1], d_states[1:], d_states[1:].unsqueeze(-2), d_gates, by_gate, update
    for d_before, d_after, d_wide, d_gate, d_parts, kept in [*zip(*columns, strict=True)][::-1]:
        d_parts.mul_(d_wide)
        add_product(d_before.addcmul_(d_after, kept), d_gate, transposed)

    rows, d_rows = (each.movedim(0, -3).flatten(-3, -2) for each in (previous, d_gates))
    d_kernel, d_bias = rows.mT @ d_rows, d_rows.sum(-2)
    torch.mul(d_candidates, d_states[1:], out=d_from_state)  # It is now the gradient for x.
    return d_gates, d_states[0].clone(), d_kernel, d_bias


def _add_product(like: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return Tensor.addmm_ if like.ndim == 2 else Tensor.baddbmm_


def _results(x: Tensor, first: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = len(x), *first.shape
    return x.new_empty(shape), x.new_empty(x.shape), x.new_empty(shape)


def _gradient_shapes(
    _: Tensor, previous: Tensor, gates: Tensor, __: Tensor, kernel: Tensor
) -> tuple[Tensor, ...]:
    shapes = gates.shape, previous.shape[1:], kernel.shape, kernel.shape[-1:]
    return tuple(map(gates.new_empty, shapes))


def _save(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_outputs: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    x, first, kernel, bias, outputs, gates, candidates = ctx.saved_tensors
    if d_outputs is None:
        return (None,) * 4
    if torch.is_grad_enabled():  # The gradient will itself be differentiated, as in a penalty.
        return torch.func.vjp(_differentiable_steps, x, first, kernel, bias)[1](d_outputs)
    return _gradients(d_outputs, torch.cat([first[None], outputs[:-1]]), gates, candidates, kernel)


def _differentiable_steps(x: Tensor, state: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    outputs = []
    for step in x:
        (z, r, n), (from_z, from_r, from_n) = step.chunk(3, 1), (state @ kernel + bias).chunk(3, 1)
        candidate = (n + (r + from_r).sigmoid() * from_n).tanh()
        outputs.append(state := candidate.lerp(state, (z + from_z).sigmoid()))
    return torch.stack(outputs)


def _register_stacked(op: Any, in_axes: Sequence[int], out_axes: tuple[int, ...]) -> None:
    """Let `vmap` call an operator once for all nets, with their axis in the given places."""

    def stacked(info: Any, given_axes: Sequence[int | None], *tensors: Tensor) -> object:
        moved = [
            each.expand(info.batch_size, *each.shape).movedim(0, axis)
            if given is None
            else each.movedim(given, axis)
            for each, given, axis in zip(tensors, given_axes, in_axes, strict=True)
        ]
        return op(*moved), out_axes

    op.register_vmap(stacked)


_steps.register_fake(_results)
_gradients.register_fake(_gradient_shapes)
_steps.register_autograd(_backward, setup_context=_save)
_register_stacked(_steps, (1, 0, 0, 0), (1, 1, 1))
_register_stacked(_gradients, (1, 1, 1, 1, 0), (1, 0, 0, 0))
