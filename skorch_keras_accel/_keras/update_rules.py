"""The updates of Keras's Adam, AdamW, SGD and RMSprop, computed by torch on Keras's own state.

Each rule has two forms, because neither can do the other's job:

- The *kernels* update all weights in a few calls, for one net or for a stack of nets. They take
  Python numbers, which a compiler would treat as constants and so compile again when one changes.
- The *formula* is tensor arithmetic on one weight, which a compiler merges into the step. Its
  numbers come in a tensor of *coefficients*. Uncompiled, it would take many calls for each weight.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import keras
import torch
from torch import Tensor

from .._compat import torch as torch_compat
from .._compat.keras_objects import instance_type
from .._compat.keras_optimizers import MOMENTUMS, VELOCITIES
from .._utils.types import Tensors

#: A function of `(weight, gradient, coefficients, *state)` that changes the weight and its state.
Formula = Callable[..., None]


class Operands(NamedTuple):
    """The tensors that the kernels change in place.

    Attributes
    ----------
    weights
        The weights to update.
    decaying
        The weights that weight decay applies to.
    state
        For each of the rule's `slot_names`, the optimizer's tensor for each weight.
    """

    weights: Tensors
    decaying: Tensors
    state: list[Tensors]


class UpdateRule(ABC):
    """The update of one optimizer, whose hyperparameters it reads on every call.

    In all methods, `rate` is the learning rate and `count` is the number of the step, from 1.
    """

    def __init__(self, optimizer: keras.Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self.device = device

    def apply(self, operands: Operands, gradients: Tensors, *, rate: float, count: int) -> None:
        """Apply weight decay and the kernels."""
        weight_decay = self.optimizer.weight_decay
        if weight_decay and operands.decaying:
            torch_compat.foreach_mul_(operands.decaying, 1 - weight_decay * rate)
        self._run_kernels(operands, gradients, rate, count)

    def coefficients(self, *, rate: float, count: int) -> list[float]:
        """Return the numbers of one step: the factor for `decay_formula`, then the formula's."""
        decay_factor = 1 - (self.optimizer.weight_decay or 0) * rate
        return [decay_factor, *self._formula_coefficients(rate, count)]

    @abstractmethod
    def supports_options(self) -> bool:
        """Tell whether the rule covers the variant that the optimizer's own options select."""

    @abstractmethod
    def hyperparameters(self) -> tuple[float, ...]:
        """Return the values of the optimizer's own options that the update depends on."""

    @abstractmethod
    def slot_names(self) -> tuple[str, ...]:
        """Return Keras's name for each kind of state that the update keeps for a weight."""

    @abstractmethod
    def formula(self) -> Formula:
        """Return the update without weight decay, in the form for a compiler."""

    @abstractmethod
    def _formula_coefficients(self, rate: float, count: int) -> list[float]: ...

    @abstractmethod
    def _run_kernels(
        self, operands: Operands, gradients: Tensors, rate: float, count: int
    ) -> None: ...


def decay_formula(weight: Tensor, coefficients: Tensor) -> None:
    weight.mul_(coefficients[0])


class AdamRule(UpdateRule):
    """Adam and AdamW, which in Keras differ only in their default weight decay."""

    def __init__(self, optimizer: keras.Optimizer, device: torch.device) -> None:
        super().__init__(optimizer, device)
        # The kernel reads the step's number from a float32, whatever torch's default dtype is.
        self._count = torch.zeros((), dtype=torch.float32, device=device)

    def supports_options(self) -> bool:
        return not self.optimizer.amsgrad

    def hyperparameters(self) -> tuple[float, ...]:
        return self.optimizer.beta_1, self.optimizer.beta_2, self.optimizer.epsilon

    def slot_names(self) -> tuple[str, ...]:
        return MOMENTUMS, VELOCITIES

    def formula(self) -> Formula:
        return _adam_formula

    def _formula_coefficients(self, rate: float, count: int) -> list[float]:
        beta_1, beta_2, epsilon = self.hyperparameters()
        step_size = rate * math.sqrt(1 - beta_2**count) / (1 - beta_1**count)
        return [step_size, 1 - beta_1, 1 - beta_2, epsilon]

    def _run_kernels(self, operands: Operands, gradients: Tensors, rate: float, count: int) -> None:
        optimizer = self.optimizer
        means, mean_squares = operands.state
        # Keras adds epsilon before the bias correction, and torch adds it afterwards.
        epsilon = optimizer.epsilon / math.sqrt(1 - optimizer.beta_2**count)
        self._count.fill_(count)
        torch_compat.fused_adam(
            operands.weights,
            gradients,
            means,
            mean_squares,
            [],  # Only AMSGrad keeps the maxima of the squares.
            [self._count] * len(gradients),
            lr=rate,
            beta1=optimizer.beta_1,
            beta2=optimizer.beta_2,
            eps=epsilon,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


def _adam_formula(
    weight: Tensor, gradient: Tensor, coefficients: Tensor, mean: Tensor, mean_square: Tensor
) -> None:
    _, step_size, one_minus_beta_1, one_minus_beta_2, epsilon = coefficients.unbind()
    mean.add_((gradient - mean) * one_minus_beta_1)
    mean_square.add_((gradient * gradient - mean_square) * one_minus_beta_2)
    weight.sub_(step_size * mean / (mean_square.sqrt() + epsilon))


class SGDRule(UpdateRule):
    """SGD: plain, with momentum, or with Nesterov's momentum."""

    def supports_options(self) -> bool:
        return True

    def hyperparameters(self) -> tuple[float, ...]:
        return self.optimizer.momentum, self.optimizer.nesterov

    def slot_names(self) -> tuple[str, ...]:
        return ("momentums",) if self.optimizer.momentum else ()

    def formula(self) -> Formula:
        if not self.optimizer.momentum:
            return _sgd_formula
        return _nesterov_formula if self.optimizer.nesterov else _momentum_formula

    def _formula_coefficients(self, rate: float, count: int) -> list[float]:
        return [rate, self.optimizer.momentum]

    def _run_kernels(self, operands: Operands, gradients: Tensors, rate: float, count: int) -> None:
        weights = operands.weights
        momentum = self.optimizer.momentum
        if not momentum:
            torch_compat.foreach_add_(weights, gradients, alpha=-rate)
            return

        velocities = operands.state[0]
        torch_compat.foreach_mul_(velocities, momentum)
        torch_compat.foreach_add_(velocities, gradients, alpha=-rate)
        if self.optimizer.nesterov:
            torch_compat.foreach_add_(weights, gradients, alpha=-rate)
            torch_compat.foreach_add_(weights, velocities, alpha=momentum)
        else:
            torch_compat.foreach_add_(weights, velocities, alpha=1)


def _sgd_formula(weight: Tensor, gradient: Tensor, coefficients: Tensor) -> None:
    _, rate, _ = coefficients.unbind()
    weight.sub_(rate * gradient)


def _momentum_formula(
    weight: Tensor, gradient: Tensor, coefficients: Tensor, velocity: Tensor
) -> None:
    _, rate, momentum = coefficients.unbind()
    velocity.mul_(momentum).sub_(rate * gradient)
    weight.add_(velocity)


def _nesterov_formula(
    weight: Tensor, gradient: Tensor, coefficients: Tensor, velocity: Tensor
) -> None:
    _, rate, momentum = coefficients.unbind()
    change = rate * gradient
    velocity.mul_(momentum).sub_(change)
    weight.add_(velocity * momentum - change)


class RMSpropRule(UpdateRule):
    """RMSprop, with or without momentum."""

    def supports_options(self) -> bool:
        return not self.optimizer.centered

    def hyperparameters(self) -> tuple[float, ...]:
        return self.optimizer.momentum, self.optimizer.rho, self.optimizer.epsilon

    def slot_names(self) -> tuple[str, ...]:
        return (VELOCITIES, MOMENTUMS) if self.optimizer.momentum > 0 else (VELOCITIES,)

    def formula(self) -> Formula:
        return _rmsprop_formula

    def _formula_coefficients(self, rate: float, count: int) -> list[float]:
        momentum, rho, epsilon = self.hyperparameters()
        return [rate, momentum, 1 - rho, epsilon]

    def _run_kernels(self, operands: Operands, gradients: Tensors, rate: float, count: int) -> None:
        optimizer = self.optimizer
        mean_squares = operands.state[0]
        torch_compat.foreach_mul_(mean_squares, optimizer.rho)
        torch_compat.foreach_addcmul_(mean_squares, gradients, gradients, 1 - optimizer.rho)
        roots = torch_compat.foreach_add(mean_squares, optimizer.epsilon)
        torch_compat.foreach_sqrt_(roots)

        if optimizer.momentum > 0:
            velocities = operands.state[1]
            torch_compat.foreach_mul_(velocities, optimizer.momentum)
            torch_compat.foreach_addcdiv_(velocities, gradients, roots, rate)
            torch_compat.foreach_add_(operands.weights, velocities, alpha=-1)
        else:
            torch_compat.foreach_addcdiv_(operands.weights, gradients, roots, -rate)


def _rmsprop_formula(
    weight: Tensor,
    gradient: Tensor,
    coefficients: Tensor,
    mean_square: Tensor,
    velocity: Tensor | None = None,
) -> None:
    _, rate, momentum, one_minus_rho, epsilon = coefficients.unbind()
    mean_square.add_((gradient * gradient - mean_square) * one_minus_rho)
    change = rate * gradient / (mean_square + epsilon).sqrt()
    if velocity is None:
        weight.sub_(change)
    else:
        velocity.mul_(momentum).add_(change)
        weight.sub_(velocity)


#: The rule for each exact type of optimizer. A subclass has none, since it may update differently.
RULES: dict[type, type[UpdateRule]] = {
    instance_type(keras.optimizers.Adam): AdamRule,
    instance_type(keras.optimizers.AdamW): AdamRule,
    instance_type(keras.optimizers.SGD): SGDRule,
    instance_type(keras.optimizers.RMSprop): RMSpropRule,
}
