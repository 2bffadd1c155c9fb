"""What `save_params` writes of a Keras model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import keras
import numpy as np
import torch

from ..._data import from_torch
from ..._keras import adapting
from ..._keras.model import FittedKerasModel
from ..._keras.variables import PositionalState
from . import data_description, layer_values

#: The prefixes of the keys that are not variables.
BOUNDARIES = "boundaries/"
CONSTANTS = "constants/"
#: The key of the description of the data. Earlier files have none.
DATA = "data"

State = Mapping[str, torch.Tensor]


class ParamsFile:
    """Stands in for a Keras model when skorch asks for its `state_dict`, or loads one.

    The state has the model's variables, the bin boundaries of its `Discretization` layers, and the
    constants of its custom layers (see `layer_values`).
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = PositionalState(self.model).state_dict()

        for position, boundaries in enumerate(adapting.boundaries(self.model)):
            if boundaries is not None:
                state[f"{BOUNDARIES}{position}"] = torch.tensor(boundaries, dtype=torch.float64)

        for key, value in layer_values.constants(self.model, with_settings=False).items():
            for index, leaf in enumerate(keras.tree.flatten(value)):
                state[f"{CONSTANTS}{key}/{index}"] = torch.from_numpy(np.array(from_torch(leaf)))
        return state

    def load_state_dict(self, state: State) -> None:
        variables = {
            key: state[key] for key in state if not key.startswith((BOUNDARIES, CONSTANTS))
        }
        PositionalState(self.model).load_state_dict(variables)

        boundaries = adapting.boundaries(self.model)
        for position, values in _entries_under(BOUNDARIES, state).items():
            boundaries[int(position)] = values.tolist()
        adapting.set_boundaries(self.model, boundaries)

        constants = {}
        for key in layer_values.constants(self.model, with_settings=False):
            leaves = _entries_under(f"{CONSTANTS}{key}/", state)
            if leaves:
                constants[key] = [leaves[str(index)] for index in range(len(leaves))]
        layer_values.set_constants(self.model, constants)


class ModuleParamsFile(ParamsFile):
    """The `ParamsFile` of a net's `module_`, which also tells what data the weights are for."""

    def __init__(
        self, fitted: FittedKerasModel, feature_names: Sequence[str], *, in_fit: bool
    ) -> None:
        super().__init__(fitted.module)
        self.fitted = fitted
        self.in_fit = in_fit
        self.description = data_description.describe(fitted, feature_names)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {**super().state_dict(), DATA: data_description.to_tensor(self.description)}

    def load_state_dict(self, state: State) -> None:
        stored = data_description.from_tensor(state[DATA]) if DATA in state else self.description
        data_description.check_same(stored, self.description)
        super().load_state_dict({key: state[key] for key in state if key != DATA})

        # Which codes have trained weights depends on the rows that the weights were trained on.
        # A running fit keeps its own, since it goes on to train the codes of its rows.
        if stored["categories"] and self.description["categories"] and not self.in_fit:
            self.fitted.inputs = replace(self.fitted.inputs, code_tables=stored["code_tables"])


def _entries_under(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
