"""Fused updates for Keras's most common optimizers: a few torch kernels on Keras's own state."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import torch as torch_compat
from .._compat.keras_objects import instance_type
from .._fit.finite import are_moderate
from .._utils.seeding import CPU
from .._utils.types import Tensors
from .object_graph import is_library
from .stock import is_stock
from .variables import apply_constraints

_plain_adam = partial(torch_compat.fused_adam, weight_decay=0.0, amsgrad=False, maximize=False)


class FusedUpdate:
    """Equals `optimizer.apply(gradients, variables)` for one list of variables.

    Hyperparameters are read on every call, so callbacks and schedules may change them.
    """

    def __init__(self, optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
        self.optimizer, self.variables = optimizer, variables
        self.params = [variable.value for variable in variables]
        self.decays = [keras_compat.decays(optimizer, variable) for variable in variables]
        self.iterations: keras.Variable = optimizer.iterations
        self.device = self.params[0].device
        # The fused kernels read a float32, whatever torch's default is.
        self.counter = torch.zeros((), dtype=torch.float32, device=self.device)
        self._known: dict[int, tuple[int, Any]] = {}
        self.slots: dict[str, Tensors] = {}
        self.kernel = _KERNELS.get(type(optimizer))
        kinds = {(param.dtype, param.device) for param in self.params}
        is_float = self.params[0].dtype in (torch.float32, torch.float64)
        is_supported = is_float and torch_compat.has_fused_optimizers(self.device)
        if len(kinds) > 1 or not is_supported or any(v.overwrite_with_gradient for v in variables):
            self.kernel = None

    def applies(self) -> bool:
        """Tell whether there is a kernel for the optimizer with its current settings."""
        optimizer = self.optimizer
        if not is_stock(optimizer):
            return False
        has_extras = optimizer.use_ema or optimizer.gradient_accumulation_steps
        is_variant = getattr(optimizer, "amsgrad", False) or getattr(optimizer, "centered", False)
        is_covered = self.kernel is not None and not (has_extras or is_variant)
        return is_covered and all(param.is_contiguous() for param in self.params)

    def is_bare(self) -> bool:
        """Tell whether the update has no clipping, no constraints and no rate schedule."""
        optimizer = self.optimizer
        clips = optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
        constrains = any(variable.constraint is not None for variable in self.variables)
        return not (clips or constrains or callable(keras_compat.learning_rate_source(optimizer)))

    def is_bounded(self) -> bool:
        """Tell whether the update is sure to turn a moderate gradient into finite weights."""
        optimizer = self.optimizer
        if not self.applies() or any(each.constraint is not None for each in self.variables):
            return False
        momenta = [getattr(optimizer, name, 0) for name in ("beta_1", "beta_2", "rho", "momentum")]
        decay, epsilon = optimizer.weight_decay or 0, getattr(optimizer, "epsilon", 1.0)
        return are_moderate(self.rate(), decay, epsilon, momenta, self.params[0].dtype)

    @contextmanager
    def series(self) -> Iterator[Callable[[Tensors], None]]:
        """Yield a faster form of the update, for many steps in a row. It needs `is_bare()`.

        The learning rate is read once and Keras's step counter is written at the end, so nothing
        else may use the optimizer inside the block.
        """
        rate, start = self.rate(), self.count()
        counts = itertools.count(start + 1)
        with torch.no_grad():
            try:
                yield lambda gradients: self.apply(_contiguous(gradients), rate, next(counts))
            finally:
                self.advance(next(counts) - start - 1)

    def __call__(self, gradients: Tensors) -> None:
        clipped, rate = keras_compat.clip_gradients(self.optimizer, gradients), self.rate()
        self.advance(1)
        self.apply(_contiguous(clipped), rate, self.count())
        apply_constraints(self.variables)

    def rate(self) -> float:
        source = keras_compat.learning_rate_source(self.optimizer)
        if isinstance(source, keras.Variable):
            return self._read(source.value)
        if self.device == CPU or not is_library(source):
            return float(self.optimizer.learning_rate)
        with keras.device("cpu"):  # One of Keras's schedules, which need not wait for the device.
            return float(source(self.count()))

    def count(self) -> int:
        return self._read(self.iterations.value)

    def advance(self, steps: int) -> None:
        counter = self.iterations.value
        before = None if counter.is_cpu else self._read(counter)
        counter.add_(steps)
        if before is not None:
            self._known[id(counter)] = torch_compat.version_of(counter), before + steps

    def _read(self, scalar: torch.Tensor) -> Any:
        """Return a tensor's value. One on a device is read only if it has changed."""
        if scalar.is_cpu:
            return scalar.item()
        version, known = torch_compat.version_of(scalar), self._known.get(id(scalar))
        if known is None or known[0] != version:
            self._known[id(scalar)] = known = version, scalar.item()
        return known[1]

    def apply(self, gradients: Tensors, rate: float, count: int) -> None:
        """Apply weight decay and the kernel. `count` is the number of this step, from 1."""
        assert self.kernel is not None
        if (decay := self.optimizer.weight_decay) and any(self.decays):
            decaying = list(itertools.compress(self.params, self.decays))
            torch_compat.foreach_mul_(decaying, 1 - decay * rate)
        self.kernel(self, gradients, rate, count)

    def slot(self, name: str) -> Tensors:
        """Return one kind of optimizer state, such as "_momentums", for each variable."""
        if name not in self.slots:
            self.slots[name] = keras_compat.slots(self.optimizer, name, self.variables)
        return self.slots[name]

    def adam(self, gradients: Tensors, rate: float, count: int) -> None:
        beta1, beta2 = self.optimizer.beta_1, self.optimizer.beta_2
        # Keras adds epsilon before the bias correction, torch after it.
        eps = self.optimizer.epsilon / math.sqrt(1 - beta2**count)
        steps = [self.counter.fill_(count)] * len(gradients)
        tensors = self.params, gradients, self.slot("_momentums"), self.slot("_velocities")
        _plain_adam(*tensors, [], steps, lr=rate, beta1=beta1, beta2=beta2, eps=eps)

    def sgd(self, gradients: Tensors, rate: float, count: int) -> None:
        momentum, nesterov = self.optimizer.momentum, self.optimizer.nesterov
        if nesterov or not momentum:
            torch_compat.foreach_add_(self.params, gradients, alpha=-rate)
        if momentum:
            velocities = self.slot("momentums")
            torch_compat.foreach_mul_(velocities, momentum)
            torch_compat.foreach_add_(velocities, gradients, alpha=-rate)
            torch_compat.foreach_add_(self.params, velocities, alpha=momentum if nesterov else 1)

    def rmsprop(self, gradients: Tensors, rate: float, count: int) -> None:
        optimizer, squares = self.optimizer, self.slot("_velocities")
        torch_compat.foreach_mul_(squares, optimizer.rho)
        torch_compat.foreach_addcmul_(squares, gradients, gradients, 1 - optimizer.rho)
        roots = torch_compat.foreach_add(squares, optimizer.epsilon)
        torch_compat.foreach_sqrt_(roots)
        if optimizer.momentum > 0:
            velocities = self.slot("_momentums")
            torch_compat.foreach_mul_(velocities, optimizer.momentum)
            torch_compat.foreach_addcdiv_(velocities, gradients, roots, rate)
            torch_compat.foreach_add_(self.params, velocities, alpha=-1)
        else:
            torch_compat.foreach_addcdiv_(self.params, gradients, roots, -rate)


def _contiguous(gradients: Tensors) -> Tensors:
    return [each.contiguous() for each in gradients]


_KERNELS: dict[type, Callable[[FusedUpdate, Tensors, float, int], None]] = {
    instance_type(keras.optimizers.Adam): FusedUpdate.adam,
    instance_type(keras.optimizers.AdamW): FusedUpdate.adam,
    instance_type(keras.optimizers.SGD): FusedUpdate.sgd,
    instance_type(keras.optimizers.RMSprop): FusedUpdate.rmsprop,
}
