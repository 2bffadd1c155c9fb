"""`StoredModel`: what files hold of a fitted torch model, and what they are checked against."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._compat.torch import uncompiled
from .._fit.model import FittedModel
from .._utils.code_pickles import TrainingData
from .._utils.history import rows_of_first_epoch
from .._utils.preserving import is_ordinary, preserved
from .._utils.types import Params
from .fingerprint import plain_fingerprint

#: Hashes of weights, by the names from `StoredModel.named_weights`.
Digests = dict[str, str]


class StoredModel:
    """A view of a `FittedModel` for saving and loading. `StoredKerasModel` is that of Keras's."""

    def __init__(self, model: FittedModel) -> None:
        self.model = model

    def part_names(self) -> list[str]:
        return list(self.model.parts.by_name())

    def part(self, name: str) -> Any:
        """Return the object whose `state_dict` stands for a part. It is empty if there is none."""
        part = self.model.parts.by_name()[name]
        return uncompiled(part) if hasattr(part, "state_dict") else torch.nn.Module()

    def part_in_files(self, name: str) -> Any:
        """Return what stands for a part in skorch's files, or None if that is the part itself."""
        return None

    def after_loading_params(self) -> None:
        """Take note that `load_params` has replaced parts of the model."""

    def layout(self) -> Params:
        """Return what must be the same in a net that takes this one's state, beside shapes."""
        optimizers = [
            getattr(optimizer, "inner", optimizer) for optimizer in self.model.optimizers()
        ]
        layout: Params = {
            "parts": sorted(self.part_names()),
            "optimizers": [type(optimizer).__name__ for optimizer in optimizers],
        }
        for index, layer in enumerate(self._innermost_torch_modules()):
            layout[f"torch module {index}"] = type(layer).__name__.removeprefix("Lazy")
        return layout

    def _innermost_torch_modules(self) -> list[torch.nn.Module]:
        innermost = []
        for name in self.model.parts.modules:
            module = self.part(name)
            if isinstance(module, torch.nn.Module):
                innermost += [layer for layer in module.modules() if not list(layer.children())]
        return innermost

    def further_state(self) -> Params:
        """Return the entries of the training state that only this kind of model has.

        If they need a later format than the first, "needed_version" is its number.
        """
        return {}

    def load_further_state(self, state: Params) -> None:
        """Take on the entries from `further_state`."""

    def adaptations(self) -> list[Params]:
        """Describe the LoRA and the quantization that a new model may lack."""
        return []

    def adapt(self, adaptations: list[Params]) -> bool:
        """Give a new model the variables of some adaptations. Tell whether it lacked any."""
        return False

    def training_data(self, history: list[Params] | None) -> TrainingData:
        """Describe the data of the last fit, so that a pickle can leave them out."""
        return TrainingData(rows_of_first_epoch(history))

    # The weights that a file may leave out

    def named_weights(self) -> dict[str, torch.Tensor]:
        """Return the ordinary tensors of the modules and criteria, named as in "module/bias"."""
        weights = self._of_torch_modules()
        return {name: weight for name, weight in weights.items() if is_ordinary(weight)}

    def _of_torch_modules(self) -> Params:
        entries: Params = {}
        for part_name in [*self.model.parts.modules, *self.model.parts.criteria]:
            part = self.part(part_name)
            if isinstance(part, torch.nn.Module):
                entries |= {f"{part_name}/{key}": item for key, item in part.state_dict().items()}
        return entries

    def frozen_weights(self) -> dict[str, torch.Tensor]:
        """Return those of `named_weights` that get no gradient."""
        # A state dict has detached views, so it does not say which of them train.
        trained = [param for param in self.model.learnable() if param.requires_grad]
        storages = {param.untyped_storage() for param in trained if is_ordinary(param)}
        weights = self.named_weights().items()
        return {
            name: weight for name, weight in weights if weight.untyped_storage() not in storages
        }

    def addresses(self) -> dict[str, int]:
        """Return where the weights are that may be the user's own, and that train in place."""
        weights = self._of_torch_modules()
        return {name: weight.data_ptr() for name, weight in weights.items() if is_ordinary(weight)}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Span the building of another model, which may change parts that this one has too."""
        with preserved(self.model.torch_modules()):
            yield

    # What tells one fit from another

    def weight_digests(self) -> list[str]:
        """Hash each tensor of the modules and the criteria."""
        digests: list[str] = []
        for name in [*self.model.parts.modules, *self.model.parts.criteria]:
            digests += map(plain_fingerprint, self.part(name).state_dict().values())
        return digests

    def settings_of_parts(self) -> object:
        """Return what the user may have changed in the built parts, beside values of tensors."""
        numbers = [
            {name: value for name, value in vars(layer).items() if type(value) in (int, float)}
            for module in self.model.torch_modules()
            for layer in module.modules()
        ]
        return [self.layout(), numbers, [param.requires_grad for param in self.model.learnable()]]

    def hashable(self, value: object) -> object:
        """Return what stands for a value in a hash of the net's settings or data."""
        return value
