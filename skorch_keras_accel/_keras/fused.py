"""A fast replacement for the `apply` of Keras's most common optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import keras
import torch

from .._compat import keras_optimizers
from .._compat import torch as torch_compat
from .._fit.finite import are_moderate
from .._utils.devices import CPU
from .._utils.types import Tensors
from .object_graph import is_library
from .stock import is_stock
from .update_rules import RULES, Operands, UpdateRule
from .variables import apply_constraints


class _Reading(NamedTuple):
    """The value that a scalar tensor had at one of its versions."""

    version: int
    value: Any


class FusedUpdate:
    """Does what `optimizer.apply(gradients, variables)` does, for one list of variables.

    It runs a few torch kernels on Keras's own state. Hyperparameters are read on every call, so
    callbacks and schedules may change them. Ask `applies()` before making an update.

    Attributes
    ----------
    params
        The tensors of the variables.
    decays
        For each variable, whether weight decay applies to it.
    rule
        The optimizer's arithmetic, or None if there are no kernels for it or for these variables.
    """

    def __init__(self, optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
        self.optimizer = optimizer
        self.variables = variables
        self.params = [variable.value for variable in variables]
        self.decays = [keras_optimizers.decays(optimizer, variable) for variable in variables]
        self.device = self.params[0].device

        self.rule: UpdateRule | None = None
        if type(optimizer) in RULES and self._kernels_accept_variables():
            self.rule = RULES[type(optimizer)](optimizer, self.device)

        self._iterations: keras.Variable = optimizer.iterations
        self._operands_by_slot_names: dict[tuple[str, ...], Operands] = {}
        self._readings_by_id: dict[int, _Reading] = {}

    def _kernels_accept_variables(self) -> bool:
        dtype = self.params[0].dtype
        if dtype not in (torch.float32, torch.float64):
            return False
        if any(param.dtype != dtype or param.device != self.device for param in self.params):
            return False
        if any(variable.overwrite_with_gradient for variable in self.variables):
            return False
        return torch_compat.has_fused_optimizers(self.device)

    def applies(self) -> bool:
        """Tell whether there are kernels for the optimizer with its current settings."""
        optimizer = self.optimizer
        if self.rule is None or not is_stock(optimizer) or not self.rule.supports_options():
            return False
        if optimizer.use_ema or optimizer.gradient_accumulation_steps:
            return False
        return all(param.is_contiguous() for param in self.params)

    def is_kernels_only(self) -> bool:
        """Tell whether the update has no clipping, no constraints and no rate schedule."""
        optimizer = self.optimizer
        clips = optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
        has_schedule = callable(keras_optimizers.learning_rate_source(optimizer))
        return not (clips or has_schedule or self._has_constraints())

    def is_bounded(self) -> bool:
        """Tell whether the update is sure to turn a moderate gradient into finite weights."""
        if not self.applies() or self._has_constraints():
            return False

        optimizer = self.optimizer
        weight_decay = optimizer.weight_decay or 0
        epsilon = getattr(optimizer, "epsilon", 1.0)
        momenta = [getattr(optimizer, name, 0) for name in ("beta_1", "beta_2", "rho", "momentum")]
        return are_moderate(self.rate(), weight_decay, epsilon, momenta, self.params[0].dtype)

    def _has_constraints(self) -> bool:
        return any(variable.constraint is not None for variable in self.variables)

    def __call__(self, gradients: Tensors) -> None:
        """Make one whole update, with its clipping, its schedule and its constraints."""
        clipped = keras_optimizers.clip_gradients(self.optimizer, gradients)
        rate = self.rate()  # A schedule goes by the number of steps before this one.
        self.advance(1)
        self.apply(clipped, rate=rate, count=self.count())
        apply_constraints(self.variables)

    @contextmanager
    def series(self) -> Iterator[Callable[[Tensors], None]]:
        """Yield a faster form of the update, for many steps in a row. It needs `is_kernels_only()`.

        The learning rate is read once and Keras's step counter is written at the end, so nothing
        else may use the optimizer inside the block.
        """
        rate = self.rate()
        count_before = self.count()
        n_steps = 0

        def update(gradients: Tensors) -> None:
            nonlocal n_steps
            n_steps += 1
            self.apply(gradients, rate=rate, count=count_before + n_steps)

        with torch.no_grad():
            try:
                yield update
            finally:
                self.advance(n_steps)

    def apply(self, gradients: Tensors, *, rate: float, count: int) -> None:
        """Apply weight decay and the kernels. `count` is the number of this step, from 1."""
        assert self.rule is not None
        contiguous = [gradient.contiguous() for gradient in gradients]
        self.rule.apply(self.operands(), contiguous, rate=rate, count=count)

    def operands(self) -> Operands:
        """Return the weights, and the optimizer's state that the rule needs for them."""
        assert self.rule is not None
        names = self.rule.slot_names()  # The names change if a callback switches momentum off.
        if names not in self._operands_by_slot_names:
            self._operands_by_slot_names[names] = Operands(
                weights=self.params,
                decaying=list(compress(self.params, self.decays)),
                state=[
                    keras_optimizers.slots(self.optimizer, name, self.variables) for name in names
                ],
            )
        return self._operands_by_slot_names[names]

    def rate(self) -> float:
        """Return the learning rate of the next step."""
        source = keras_optimizers.learning_rate_source(self.optimizer)
        if isinstance(source, keras.Variable):
            return self._read(source.value)
        if self.device == CPU or not is_library(source):
            return float(self.optimizer.learning_rate)
        # Keras's own schedules can run on the CPU, where they need not wait for the device.
        with keras.device("cpu"):
            return float(source(self.count()))

    def count(self) -> int:
        """Return the number of steps that the optimizer has made."""
        return self._read(self._iterations.value)

    def advance(self, n_steps: int) -> None:
        """Add to Keras's step counter."""
        counter = self._iterations.value
        if counter.is_cpu:
            counter.add_(n_steps)
            return

        # The new value is noted, so that the next `count()` need not wait for the device.
        count = self._read(counter) + n_steps
        counter.add_(n_steps)
        self._readings_by_id[id(counter)] = _Reading(torch_compat.version_of(counter), count)

    def _read(self, scalar: torch.Tensor) -> Any:
        """Return a tensor's value. A tensor on a device is read only if it has changed."""
        if scalar.is_cpu:
            return scalar.item()

        version = torch_compat.version_of(scalar)
        reading = self._readings_by_id.get(id(scalar))
        if reading is None or reading.version != version:
            reading = _Reading(version, scalar.item())
            self._readings_by_id[id(scalar)] = reading
        return reading.value
