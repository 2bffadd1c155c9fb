"""A torch parameter group through which schedulers read and set a Keras optimizer's options."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras_optimizers


class KerasParamGroup(dict[str, Any]):
    """A torch parameter group whose hyperparameters live in a Keras optimizer.

    Attributes
    ----------
    forwarded
        The keys, under torch's names, that are read from the optimizer and written to it.
    """

    def __init__(self, optimizer: keras.Optimizer, params: list[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self.forwarded = ["lr"]
        if hasattr(optimizer, "beta_2"):
            self.forwarded.append("betas")
        self.forwarded += [key for key in ("momentum", "weight_decay") if hasattr(optimizer, key)]
        super().__init__(dict.fromkeys(self.forwarded), params=params)

    def __getitem__(self, key: str) -> Any:
        if key not in self.forwarded:
            return super().__getitem__(key)
        if key == "lr":
            return self._learning_rate()
        if key == "betas":
            return self.optimizer.beta_1, self.optimizer.beta_2
        return getattr(self.optimizer, key)

    # The methods of `dict` would bypass `__getitem__` and `__setitem__`.
    get = MutableMapping.get  # type: ignore[assignment]
    items = MutableMapping.items  # type: ignore[assignment]
    values = MutableMapping.values  # type: ignore[assignment]
    setdefault = MutableMapping.setdefault
    update = MutableMapping.update

    def __iter__(self) -> Iterator[str]:
        # Only with its own `__iter__` do `dict()`, `**` and `copy` call a dict's `__getitem__`.
        return super().__iter__()

    def __ior__(self, other: Any) -> "KerasParamGroup":  # type: ignore[misc, override]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(dict(self))

    def _learning_rate(self) -> Any:
        """Return the learning rate, unrounded if the optimizer still has the one last set here.

        Keras rounds the rate to float32. Schedulers multiply it repeatedly, so errors would add up.
        """
        rate = float(self.optimizer.learning_rate)
        last_set = super().__getitem__("lr")
        if last_set is not None and np.float32(last_set) == np.float32(rate):
            return last_set
        return rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self.forwarded:
            self._set_in_optimizer(key, value)
        super().__setitem__(key, value)

    def _set_in_optimizer(self, key: str, value: Any) -> None:
        optimizer = self.optimizer
        if key == "lr":
            if not isinstance(keras_optimizers.learning_rate_source(optimizer), keras.Variable):
                raise ValueError(
                    "The optimizer's learning rate follows a Keras schedule, so it cannot also be "
                    "set. Remove the schedule or the callback that sets it."
                )
            optimizer.learning_rate = float(value)
        elif key == "betas":
            optimizer.beta_1, optimizer.beta_2 = value
        elif key == "momentum" and value and not optimizer.momentum:
            raise ValueError(
                "A Keras optimizer without momentum cannot be given some later. Set "
                "optimizer__momentum, or cycle_momentum=False on the scheduler."
            )
        else:
            setattr(optimizer, key, value)

    def extras(self) -> dict[str, Any]:
        """Return the entries that schedulers have added to this group, such as `initial_lr`."""
        added = {key: self[key] for key in self if key not in self.forwarded}
        return {**added, "params": None, "lr": self["lr"]}

    def load_extras(self, extras: dict[str, Any]) -> None:
        """Take the entries from `extras()`. The optimizer's own rate is left as it is."""
        super().update(extras, params=self["params"])
