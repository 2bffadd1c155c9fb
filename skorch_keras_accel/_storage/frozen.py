"""Finds the weights that a state file may leave out.

Such a weight is frozen, and still has the value that a new net with the same parameters gets. Both
values are hashed, so it does not matter what has changed a weight: an epoch before it was frozen, a
forward pass, a callback or the user.
"""

import gc
import warnings
from collections.abc import Callable, Iterable

import torch

from .._utils import disk
from .fingerprint import plain_fingerprint
from .stored_model import Digests, StoredModel

#: A checkpoint stays whole unless this many bytes, and this share of the weights, can be left out.
MIN_BYTES = 2**20
MIN_SHARE = 0.25


class FrozenWeights:
    """Compares a model's frozen weights with those of a new net, for one fit or for one file.

    `built_digests` hashes the weights of a new net. It builds one, so it is called at most once.
    """

    def __init__(self, stored: StoredModel, built_digests: Callable[[], Digests]) -> None:
        self._stored = stored
        self._built_digests = built_digests
        self._as_built: Digests | None = None
        self._build_has_failed = False
        #: The weights that have differed from a new net's. They are not hashed again.
        self._changed: set[str] = set()

    def unchanged(self) -> Digests:
        """Return the digest of each frozen weight that a new net has too."""
        digests = {}
        for name, weight in self._stored.frozen_weights().items():
            built_digest = self.as_built().get(name)
            if built_digest is None or name in self._changed:
                continue
            if plain_fingerprint(weight) == built_digest:
                digests[name] = built_digest
            else:
                self._changed.add(name)
        return digests

    def as_built(self) -> Digests:
        """Return the digests of a new net's weights. There are none if it cannot be built."""
        if self._as_built is not None:
            return self._as_built

        try:
            self._as_built = self._built_digests()
        except Exception as error:  # The user's code may raise anything. The file matters more.
            self._as_built = {}
            self._build_has_failed = True
            warnings.warn(
                "The frozen weights are saved too, since a new net may not get them: building "
                f"the module again has raised {error!r}.",
                stacklevel=2,
            )
        if disk.is_large_model(self._stored.model.weights()):
            gc.collect()  # A Keras model is in reference cycles, so the new one would linger.
        return self._as_built

    def may_be_worth_leaving_out(self) -> bool:
        """Tell, without hashing or building, whether a checkpoint might be worth making smaller."""
        weights = self._stored.model.weights()
        return self._is_large_share(weight for weight in weights if not weight.requires_grad)

    def is_worth_leaving_out(self, digests: Digests) -> bool:
        weights = self._stored.named_weights()
        return self._is_large_share(weights[name] for name in digests)

    def warn_if_many_are_kept(self, left_out: Digests) -> None:
        """Say why a file that should be small is not."""
        weights = self._stored.frozen_weights()
        kept = [weight for name, weight in weights.items() if name not in left_out]
        if self._is_large_share(kept) and not self._build_has_failed:
            warnings.warn(
                f"Despite trainable_only, the file holds {_size(kept) / 1e6:.1f} MB of frozen "
                "weights, since a new net may not have them. They have changed, are random, or "
                "were frozen late. Load and freeze pretrained weights as the module is built, and "
                "set random_state.",
                stacklevel=3,
            )

    def _is_large_share(self, weights: Iterable[torch.Tensor]) -> bool:
        return _size(weights) >= max(MIN_BYTES, MIN_SHARE * _size(self._stored.model.weights()))


def _size(tensors: Iterable[torch.Tensor]) -> int:
    # A sparse tensor has no `nbytes`.
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


# Weights that are the user's own
#
# A net trains torch modules in place. Its module may be an instance, or may take a backbone from a
# parameter or a closure, so building it again cannot show what it was like before training. Its
# digests are therefore also taken as the net is initialized.


def initial_digests(
    stored: StoredModel, previous_model: StoredModel, previous_digests: Digests, *, may_freeze: bool
) -> Digests:
    """Hash the frozen weights of torch modules that have just been built.

    Parameters
    ----------
    previous_model, previous_digests
        The net's previous model, and the result for it. A weight that both models have may have
        been trained, and so keeps what was known of it.
    may_freeze
        Whether a callback may freeze further weights, so that all must be hashed.
    """
    has_frozen = any(not param.requires_grad for param in stored.model.weights())
    if not (may_freeze or has_frozen):
        return previous_digests

    weights = stored.named_weights() if may_freeze else stored.frozen_weights()
    previous_addresses = set(previous_model.addresses().values())
    digests = dict(previous_digests)
    for name, address in stored.addresses().items():
        if name in weights and address not in previous_addresses:
            digests[name] = plain_fingerprint(weights[name])
    return digests


def digests_of_new(new: StoredModel, initial: Digests) -> Digests:
    """Hash the weights of a new model. Those of torch modules must match their initial digests."""
    torch_weight_names = set(new.addresses())
    digests = {}
    for name, weight in new.named_weights().items():
        digest = plain_fingerprint(weight)
        if name not in torch_weight_names or digest == initial.get(name):
            digests[name] = digest
    return digests
