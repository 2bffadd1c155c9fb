"""The fused updates as plain tensor arithmetic, which a compiler can merge into a step.

A formula changes one weight and its optimizer state in place. The hyperparameters come in a tensor,
so that a new learning rate needs no new compilation. They are those of `numbers`, in that order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
from torch import Tensor


class Formula(NamedTuple):
    """A function of `(weight, gradient, numbers, *state)`, and Keras's names for that state."""

    function: Callable[..., None]
    slots: tuple[str, ...]


def formula_for(optimizer: keras.Optimizer) -> Formula:
    """Return the formula of an optimizer that has a fused update."""
    if isinstance(optimizer, keras.optimizers.Adam):
        return Formula(_adam, ("_momentums", "_velocities"))
    if isinstance(optimizer, keras.optimizers.RMSprop):
        return Formula(_rmsprop, ("_velocities", "_momentums")[: 1 + (optimizer.momentum > 0)])
    if not optimizer.momentum:
        return Formula(_sgd, ())
    return Formula(_nesterov if optimizer.nesterov else _momentum, ("momentums",))


def numbers(optimizer: keras.Optimizer, rate: float, count: int) -> list[float]:
    """Return the numbers for the update with this count, from 1.

    They are what weight decay keeps, the step size, two numbers for running averages, and epsilon.
    """
    kept = 1 - (optimizer.weight_decay or 0) * rate
    if isinstance(optimizer, keras.optimizers.Adam):
        beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
        size = rate * math.sqrt(1 - beta_2**count) / (1 - beta_1**count)
        return [kept, size, 1 - beta_1, 1 - beta_2, optimizer.epsilon]
    if isinstance(optimizer, keras.optimizers.RMSprop):
        return [kept, rate, optimizer.momentum, 1 - optimizer.rho, optimizer.epsilon]
    return [kept, rate, optimizer.momentum, 0, 0]


def decay(weight: Tensor, numbers: Tensor) -> None:
    weight.mul_(numbers[0])


def _adam(weight: Tensor, gradient: Tensor, numbers: Tensor, mean: Tensor, square: Tensor) -> None:
    _, size, to_mean, to_square, epsilon = numbers.unbind()
    mean.add_((gradient - mean) * to_mean)
    square.add_((gradient * gradient - square) * to_square)
    weight.sub_(size * mean / (square.sqrt() + epsilon))


def _rmsprop(
    weight: Tensor, gradient: Tensor, numbers: Tensor, square: Tensor, speed: Tensor | None = None
) -> None:
    _, size, momentum, to_square, epsilon = numbers.unbind()
    square.add_((gradient * gradient - square) * to_square)
    change = size * gradient / (square + epsilon).sqrt()
    weight.sub_(change if speed is None else speed.mul_(momentum).add_(change))


def _sgd(weight: Tensor, gradient: Tensor, numbers: Tensor) -> None:
    weight.sub_(numbers[1] * gradient)


def _momentum(weight: Tensor, gradient: Tensor, numbers: Tensor, speed: Tensor) -> None:
    weight.add_(speed.mul_(numbers[2]).sub_(numbers[1] * gradient))


def _nesterov(weight: Tensor, gradient: Tensor, numbers: Tensor, speed: Tensor) -> None:
    change = numbers[1] * gradient
    weight.add_(speed.mul_(numbers[2]).sub_(change) * numbers[2] - change)
