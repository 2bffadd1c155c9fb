"""From the `distribution` parameter to a mesh of processes and a layout for each variable."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._keras import variables

KINDS = keras.distribution.DataParallel | keras.distribution.ModelParallel


@dataclass
class Plan:
    """How a fit is sharded.

    Attributes
    ----------
    mesh
        The size of each axis of the mesh, by name.
    batch_axis
        The axis along which the processes take different rows.
    layout_map
        The layouts of a `ModelParallel`, or None with FSDP.
    reshards
        With FSDP, whether a layer frees its gathered weights between the forward and the backward
        pass. None without FSDP.
    """

    mesh: dict[str, int]
    batch_axis: str
    layout_map: Any = None
    reshards: bool | None = field(default=None, kw_only=True)

    def layouts(self, model: keras.Model) -> list[tuple[keras.Variable, dict[str, int]]]:
        """Return each variable that may train, with the dimension that each mesh axis splits."""
        learnable = variables.learnable(model)
        if self.layout_map is None:
            return [(v, {self.batch_axis: 0} if v.ndim else {}) for v in learnable.values()]
        for key in self.layout_map:
            paths = (path for name, each in learnable.items() for path in (each.path, name))
            if not any(key == path or re.fullmatch(key, path) for path in paths):
                raise ValueError(
                    f"The layout key {key!r} matches no trainable variable. A key must match a "
                    f"whole path. The paths are {[each.path for each in learnable.values()]}."
                )
        return [(each, self._split_dims(each, name)) for name, each in learnable.items()]

    def _split_dims(self, variable: keras.Variable, name: str) -> dict[str, int]:
        layout = self.layout_map[variable.path] or self.layout_map[name]
        axes = () if layout is None else layout.axes
        named = [axis for axis in axes if axis is not None]
        if len(axes) > variable.ndim or len(set(named) & self.mesh.keys()) < len(named):
            raise ValueError(
                f"The layout {axes} does not fit {variable.path}, of shape {variable.shape}. Give "
                f"each dimension None or one of {list(self.mesh)}, and use no axis twice."
            )
        return {axis: axes.index(axis) for axis in named if self.mesh[axis] > 1}


def check_distribution(given: object) -> None:
    """Raise a `ValueError` unless `given` is a valid value of the `distribution` parameter."""
    is_function = callable(given) and not isinstance(given, type)
    if not (given is None or is_function or isinstance(given, KINDS) or given == "fsdp"):
        raise ValueError(
            "distribution must be None, 'fsdp', a keras.distribution.ModelParallel or "
            f"DataParallel, or a function that returns one, got {given!r}."
        )


def make_plan(given: Any, n_processes: int, reshards: bool = True) -> Plan | None:
    """Return how `distribution` shards a fit, or None if each process holds the whole model."""
    check_distribution(chosen := given() if callable(given) else given)
    if chosen is None or callable(chosen):
        if given is not None:
            raise ValueError(f"The function given as distribution returned {chosen!r}.")
        return None
    if isinstance(chosen, str):
        if n_processes == 1:
            raise ValueError(
                "distribution='fsdp' needs several processes. Set num_processes, start the script "
                "with a launcher, or set distribution=None."
            )
        return Plan({"batch": n_processes}, "batch", reshards=reshards)

    mesh = chosen.device_mesh
    if math.prod(mesh.shape) != n_processes:
        raise ValueError(
            f"The distribution has a mesh of shape {tuple(mesh.shape)}, which needs as many "
            f"processes as devices, but this fit has {n_processes}. Set num_processes="
            f"{math.prod(mesh.shape)}, launch that many, or set distribution=None."
        )
    if isinstance(chosen, keras.distribution.DataParallel):
        return None
    if not keras_compat.HAS_DISTRIBUTION:
        raise ValueError(
            f"ModelParallel needs Keras 3.16 or later, not {keras.__version__}. Upgrade it, or "
            "use distribution='fsdp'."
        )
    numbers = [str(name).rpartition(":")[2] for name in mesh.devices.flat]
    if numbers != list(map(str, range(n_processes))):
        raise ValueError(
            f"The mesh must list its devices in order, from 0, got {mesh.devices.tolist()}. To "
            "change which are neighbours, reorder its axes."
        )
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    return Plan(sizes, chosen.batch_dim_name, keras_compat.layout_map(chosen))
