"""The settings of a `keras.distribution`, as plain data.

A distribution itself cannot be stored, because one that was used holds process groups.
"""

from typing import TypeAlias

import keras

from ..._compat import keras as keras_compat
from ..._utils.types import Params

Distribution: TypeAlias = keras.distribution.DataParallel | keras.distribution.ModelParallel


def settings_of(distribution: Distribution) -> Params:
    """Return a distribution's mesh, its batch axis and, if it shards the model, its layouts."""
    layouts = None
    if isinstance(distribution, keras.distribution.ModelParallel):
        layout_map = keras_compat.layout_map(distribution)
        layouts = {pattern: layout.axes for pattern, layout in layout_map.items()}

    mesh = distribution.device_mesh
    return {
        "mesh": (tuple(mesh.shape), list(mesh.axis_names), mesh.devices.tolist()),
        "batch_axis": distribution.batch_dim_name,
        "layouts": layouts,
    }


def from_settings(settings: Params) -> Distribution:
    """Make a new distribution from what `settings_of` returned."""
    shape, axis_names, devices = settings["mesh"]
    mesh = keras.distribution.DeviceMesh(shape=shape, axis_names=axis_names, devices=devices)
    if settings["layouts"] is None:
        return keras.distribution.DataParallel(mesh)

    layout_map = keras.distribution.LayoutMap(mesh)
    layout_map.update(settings["layouts"])
    return keras.distribution.ModelParallel(
        layout_map=layout_map, batch_dim_name=settings["batch_axis"]
    )
