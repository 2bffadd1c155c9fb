"""What `save_params` writes of a Keras model."""

from collections.abc import Mapping

import keras
import numpy as np
import torch

from ..._data import from_torch
from ..._keras import adapting
from ..._keras.variables import PositionalState
from . import layer_values

BOUNDARIES = "boundaries/"
CONSTANTS = "constants/"


class ParamsFile:
    """Stands in for a model, with its variables and the arrays that its layers have beside them."""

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

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        weights = {k: v for k, v in state.items() if not k.startswith((BOUNDARIES, CONSTANTS))}
        PositionalState(self.model).load_state_dict(weights)

        boundaries = adapting.boundaries(self.model)
        for position, values in _entries(state, BOUNDARIES).items():
            boundaries[int(position)] = values.tolist()
        adapting.set_boundaries(self.model, boundaries)

        constants = {}
        for key in layer_values.constants(self.model, with_settings=False):
            leaves = _entries(state, f"{CONSTANTS}{key}/")
            if leaves:
                constants[key] = [leaves[str(index)] for index in range(len(leaves))]
        layer_values.set_constants(self.model, constants)


def _entries(state: Mapping[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
