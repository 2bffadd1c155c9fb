"""Finds the weights that a state file may leave out.

Such a weight is frozen, and still has the value that a new net with the same parameters gets. Both
values are hashed, so it does not matter what has changed a weight: an epoch before it was frozen, a
forward pass, a callback or the user.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._compat.torch_versions import write_count
from .._utils import disk
from .fingerprint import plain_fingerprint
from .stored_model import Digests, StoredModel

#: A checkpoint stays whole unless this many bytes, and this share of the weights, can be left out.
MIN_BYTES = 2**20
MIN_SHARE = 0.25


class _Stamp(NamedTuple):
    """Changes when torch writes to a tensor, or when the tensor gets other memory."""

    storage: weakref.ref[torch.UntypedStorage]
    n_writes: int | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Stamp":
        return cls(weakref.ref(tensor.untyped_storage()), write_count(tensor))

    def matches(self, tensor: torch.Tensor) -> bool:
        if self.n_writes is None or self.storage() is not tensor.untyped_storage():
            return False
        return self.n_writes == write_count(tensor)


class FrozenWeights:
    """Compares a model's frozen weights with those of a new net, for one fit or for one file.

    `built_digests` hashes the weights of a new net. It builds one, so it is called at most once.
    """

    def __init__(self, stored: StoredModel, built_digests: Callable[[], Digests]) -> None:
        self._stored = stored
        self._built_digests = built_digests
        self._as_built: Digests | None = None
        #: The weights that have differed from a new net's. They are not hashed again.
        self._changed: set[str] = set()
        #: How each large weight stood when it was last found to be unchanged.
        self._stamps: dict[str, _Stamp] = {}

    def unchanged(self, *, trusts_stamps: bool = False) -> Digests:
        """Return the digest of each frozen weight that a new net has too.

        With `trusts_stamps`, a large weight that torch has not written to is not hashed again. That
        is only safe if no code has run that may write through `.data`.
        """
        digests = {}
        for name, weight in self._stored.frozen_weights().items():
            if name in self._changed or name not in self.as_built():
                continue
            stamp = self._stamps.get(name)
            is_untouched = trusts_stamps and stamp is not None and stamp.matches(weight)
            if not is_untouched and plain_fingerprint(weight) != self.as_built()[name]:
                self._changed.add(name)
                continue

            digests[name] = self.as_built()[name]
            if disk.is_large(weight):  # Batch norm's kernels update its statistics uncounted.
                self._stamps[name] = _Stamp.of(weight)
        return digests

    def as_built(self) -> Digests:
        """Return the digests of a new net's weights."""
        if self._as_built is None:
            try:
                self._as_built = self._built_digests()
            except Exception as error:  # The user's code may raise anything. The file matters more.
                self._as_built = {}
                warnings.warn(
                    "The frozen weights are saved too, since a new net may not get them: building "
                    f"the module again has raised {error!r}.",
                    stacklevel=2,
                )
        return self._as_built

    def are_many(self) -> bool:
        """Tell, without hashing or building, whether a checkpoint might be worth making smaller."""
        weights = self._stored.model.weights()
        return self._is_much(sum(_size(weight) for weight in weights if not weight.requires_grad))

    def is_worth_leaving_out(self, digests: Digests) -> bool:
        weights = self._stored.named_weights()
        return self._is_much(sum(_size(weights[name]) for name in digests))

    def _is_much(self, n_bytes: int) -> bool:
        all_bytes = sum(map(_size, self._stored.model.weights()))
        return n_bytes >= max(MIN_BYTES, MIN_SHARE * all_bytes)


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize  # A sparse tensor has no `nbytes`.


# Weights that are the user's own
#
# A net trains a torch module instance in place, so building it again cannot show what it was like.
# Its digests are taken as the net is initialized.


def initial_digests(
    stored: StoredModel, earlier_model: StoredModel, earlier: Digests, *, may_freeze: bool
) -> Digests:
    """Hash the frozen weights of torch modules that have just been built.

    Parameters
    ----------
    earlier_model, earlier
        The net's previous model, and the result for it. A weight that both models have may have
        been trained, and so keeps what was known of it.
    may_freeze
        Whether a callback may freeze further weights, so that all must be hashed.
    """
    has_frozen = any(not param.requires_grad for param in stored.model.weights())
    if not (may_freeze or has_frozen):
        return earlier

    weights = stored.named_weights() if may_freeze else stored.frozen_weights()
    earlier_addresses = set(earlier_model.addresses().values())
    digests = dict(earlier)
    for name, address in stored.addresses().items():
        if name in weights and address not in earlier_addresses:
            digests[name] = plain_fingerprint(weights[name])
    return digests


def digests_of_new(new: StoredModel, *, in_use: set[int], initial: Digests) -> Digests:
    """Hash the weights of a new model. One at an address `in_use` must be as it was at first."""
    addresses = new.addresses()
    digests = {}
    for name, weight in new.named_weights().items():
        digest = plain_fingerprint(weight)
        if addresses.get(name) not in in_use or digest == initial.get(name):
            digests[name] = digest
    return digests
