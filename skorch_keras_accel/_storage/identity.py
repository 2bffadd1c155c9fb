"""The state in which a net starts a fit. A checkpoint's name does not say it, so the file does."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from .._utils.types import Params
from .fingerprint import fingerprint
from .frozen import FrozenWeights
from .named_values import NamedValues
from .stored_model import StoredModel


@dataclass(frozen=True)
class FitIdentity:
    """Describes and compares the starts of fits.

    Attributes
    ----------
    rebuilt_digests
        Hashes the weights of the net's modules as they come out when built with another seed. A
        weight that the build function loads from a file is the same there, and a random one is not.
    frozen
        Finds the weights that a checkpoint need not hold, since any run of the fit has them.
    named_values
        The values that the fit's code names and its key leaves out. `checkpoint_key` finds them.
    """

    stored: StoredModel
    rebuilt_digests: Callable[[], list[str]]
    frozen: FrozenWeights
    named_values: NamedValues = field(default_factory=NamedValues)

    def describe_start(self, initial_digests: list[str]) -> Params:
        """Describe the state that the model is in, given its weights as they were built."""
        stored = self.stored
        digests = stored.weight_digests()
        initial = set(initial_digests)
        optimizer_states = [
            stored.part(name).state_dict() for name in stored.model.parts.optimizers
        ]
        settings = [stored.settings_of_parts(), optimizer_states]
        return {
            "weights": digests,
            "is_initial": [digest in initial for digest in digests],
            "settings": fingerprint(settings, stored.hashable, follow_mutable=False),
        }

    def is_same_start(self, ours: Params, theirs: Params) -> bool:
        """Compare two descriptions. Weights may differ only where both are fresh random draws."""
        if ours["settings"] != theirs["settings"] or len(ours["weights"]) != len(theirs["weights"]):
            return False
        if not self.named_values.agree_with(theirs.get("named", {})):
            return False
        for position, digest in enumerate(ours["weights"]):
            if digest == theirs["weights"][position]:
                continue
            are_fresh = ours["is_initial"][position] and theirs["is_initial"][position]
            is_random = are_fresh and digest not in self.rebuilt_digests()
            if not is_random:
                return False

        can_supply_left_out_weights = set(theirs.get("left_out", ())) <= set(ours["weights"])
        if not can_supply_left_out_weights:
            warnings.warn(
                "A checkpoint of this fit cannot be resumed: it leaves out random frozen weights, "
                "and random_state now gives other ones. To resume it, use the versions of Keras "
                "and torch, and the kind of processor, that it was written with.",
                stacklevel=2,
            )
        return can_supply_left_out_weights
