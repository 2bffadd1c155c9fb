"""What `save_params` writes of a Keras model."""

from collections.abc import Mapping

import keras
import numpy as np
import torch

from ..._data import from_torch
from ..._keras import adapting
from ..._keras.variables import PositionalState
from . import layer_values

#: The prefixes of the keys that are not variables.
BOUNDARIES = "boundaries/"
CONSTANTS = "constants/"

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


def _entries_under(prefix: str, state: State) -> dict[str, torch.Tensor]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
