"""Whether a net asks for sharding. This is needed before there is a model, and so a plan."""

import keras

from ..._compat import keras as keras_compat
from ..._compat.accelerate import launched_processes
from ..._fit.accelerator_settings import fsdp_plugin
from ..._utils.types import Params


def may_shard(params: Params) -> bool:
    """Tell whether the fit of a net with these parameters may shard its weights."""
    if (params["num_processes"] or launched_processes()) == 1:
        return False

    given = params["distribution"] or keras_compat.distribution()
    if given is None:
        return fsdp_plugin(params["accelerator"]) is not None
    return not isinstance(given, keras.distribution.DataParallel)
