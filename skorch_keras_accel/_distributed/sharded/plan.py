"""From the `distribution` parameter to a mesh of processes and a layout for each variable."""

import math
import re
from dataclasses import dataclass
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._compat.accelerate import launched_processes
from ..._fit.accelerator_settings import fsdp_plugin
from ..._keras import variables
from ..._utils.checks import check_count
from ..._utils.types import Params

KerasDistribution = keras.distribution.DataParallel | keras.distribution.ModelParallel
#: For each mesh axis that splits a variable, the dimension of the variable that it splits.
SplitDims = dict[str, int]


@dataclass(kw_only=True)
class ShardingPlan:
    """How a fit is sharded: by FSDP, or by the layouts of a Keras `ModelParallel`.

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
    reshards: bool | None = None

    def layouts(self, model: keras.Model) -> list[tuple[keras.Variable, SplitDims]]:
        """Return each variable that may train, with the dimension that each mesh axis splits."""
        learnable = variables.learnable(model)
        if self.layout_map is None:
            return [(variable, self._fsdp_dims(variable)) for variable in learnable.values()]

        self._check_layout_keys(learnable)
        return [
            (variable, self._layout_dims(variable, name)) for name, variable in learnable.items()
        ]

    def _fsdp_dims(self, variable: keras.Variable) -> SplitDims:
        """FSDP splits the first dimension of every variable but a scalar."""
        return {self.batch_axis: 0} if variable.ndim > 0 else {}

    def _check_layout_keys(self, learnable: dict[str, keras.Variable]) -> None:
        """Refuse a key that matches no variable, with which Keras would silently shard nothing."""
        paths = [variable.path for variable in learnable.values()]
        paths_and_names = [*paths, *learnable]
        for key in self.layout_map:
            if key in paths_and_names:
                continue
            if not any(re.fullmatch(key, path) for path in paths_and_names):
                raise ValueError(
                    f"The layout key {key!r} matches no trainable variable. A key must match a "
                    f"whole path. The paths are {paths}."
                )

    def _layout_dims(self, variable: keras.Variable, name: str) -> SplitDims:
        layout = self.layout_map[variable.path] or self.layout_map[name]
        axes = () if layout is None else layout.axes
        used_axes = [axis for axis in axes if axis is not None]

        has_unknown_axis = any(axis not in self.mesh for axis in used_axes)
        repeats_axis = len(set(used_axes)) < len(used_axes)
        if len(axes) > variable.ndim or has_unknown_axis or repeats_axis:
            raise ValueError(
                f"The layout {axes} does not fit {variable.path}, of shape {variable.shape}. Give "
                f"each dimension None or one of {list(self.mesh)}, and use no axis twice."
            )
        return {axis: axes.index(axis) for axis in used_axes if self.mesh[axis] > 1}


def check_distribution(given: object) -> None:
    """Raise a `ValueError` unless `given` is a valid value of the `distribution` parameter."""
    is_function = callable(given) and not isinstance(given, type)
    if given is None or is_function or isinstance(given, KerasDistribution) or given == "fsdp":
        return
    raise ValueError(
        "distribution must be None, 'fsdp', a keras.distribution.ModelParallel or "
        f"DataParallel, or a function that returns one, got {given!r}."
    )


def requested_distribution(params: Params, n_processes: int) -> Any:
    """Return the net's `distribution`, else Keras's global one, else "fsdp" if accelerate asks."""
    if params["distribution"] is not None or params["num_processes"] == 1:
        return params["distribution"]
    global_distribution = keras_compat.distribution()
    if global_distribution is not None:
        return global_distribution
    has_plugin = n_processes > 1 and fsdp_plugin(params["accelerator"]) is not None
    return "fsdp" if has_plugin else None


def may_shard(params: Params) -> bool:
    """Tell whether a net's fit may shard its weights, before there is a model and so a plan."""
    given = params["num_processes"]
    n_processes = launched_processes() if given is None else check_count("num_processes", given, 1)
    if n_processes == 1:
        return False
    requested = requested_distribution(params, n_processes)
    return requested is not None and not isinstance(requested, keras.distribution.DataParallel)


def make_plan(given: Any, n_processes: int, reshards: bool = True) -> ShardingPlan | None:
    """Return how `distribution` shards a fit, or None if each process holds the whole model."""
    if given is None:
        return None
    distribution = given() if callable(given) else given
    check_distribution(distribution)
    if distribution is None or callable(distribution):
        raise ValueError(f"The function given as distribution returned {distribution!r}.")

    if distribution == "fsdp":
        return _fsdp_plan(n_processes, reshards=reshards)
    _check_mesh_size(distribution.device_mesh, n_processes)
    if isinstance(distribution, keras.distribution.DataParallel):
        return None
    return _model_parallel_plan(distribution)


def _fsdp_plan(n_processes: int, *, reshards: bool) -> ShardingPlan:
    if n_processes == 1:
        raise ValueError(
            "distribution='fsdp' needs several processes. Set num_processes, start the script "
            "with a launcher, or set distribution=None."
        )
    return ShardingPlan(mesh={"batch": n_processes}, batch_axis="batch", reshards=reshards)


def _check_mesh_size(mesh: keras.distribution.DeviceMesh, n_processes: int) -> None:
    n_devices = math.prod(mesh.shape)
    if n_devices != n_processes:
        raise ValueError(
            f"The distribution has a mesh of shape {tuple(mesh.shape)}, which needs as many "
            f"processes as devices, but this fit has {n_processes}. Set num_processes="
            f"{n_devices}, launch that many, or set distribution=None."
        )


def _model_parallel_plan(distribution: keras.distribution.ModelParallel) -> ShardingPlan:
    if not keras_compat.HAS_DISTRIBUTION:
        raise ValueError(
            f"ModelParallel needs Keras 3.16 or later, not {keras.__version__}. Upgrade it, or "
            "use distribution='fsdp'."
        )

    mesh = distribution.device_mesh
    for rank, device in enumerate(mesh.devices.flat):
        device_number = str(device).rpartition(":")[2]
        if device_number != str(rank):
            raise ValueError(
                f"The mesh must list its devices in order, from 0, got {mesh.devices.tolist()}. To "
                "change which are neighbours, reorder its axes."
            )

    return ShardingPlan(
        mesh=dict(zip(mesh.axis_names, mesh.shape, strict=True)),
        batch_axis=distribution.batch_dim_name,
        layout_map=keras_compat.layout_map(distribution),
    )
