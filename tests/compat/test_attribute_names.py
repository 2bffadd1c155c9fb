"""The private attributes that `_compat/` names exist, and hold what it says."""

from skorch_keras_accel._compat import keras as keras_compat
from skorch_keras_accel._compat import keras_optimizers
from skorch_keras_accel._compat.numpy import MEMMAP_BOOKKEEPING

import keras
import numpy as np
import pytest


@pytest.mark.parametrize("cls", [keras.initializers.GlorotUniform, keras.random.SeedGenerator])
def test_a_seed_is_only_in_the_seed_attributes(cls):
    holders = {name for name, value in vars(cls(seed=1234)).items() if str(value) == "1234"}
    assert holders
    assert holders <= keras_compat.SEED_ATTRIBUTES


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("RMSprop", {"momentum": 0.5})])
def test_an_optimizer_lists_its_momentums_and_velocities(name, options):
    optimizer = getattr(keras.optimizers, name)(**options)
    optimizer.build([keras.Variable(np.ones(2, "float32"))])

    (momentum,) = getattr(optimizer, keras_optimizers.MOMENTUMS)
    (velocity,) = getattr(optimizer, keras_optimizers.VELOCITIES)
    assert momentum.name.endswith("momentum")
    assert velocity.name.endswith("velocity")


def test_the_only_attribute_of_a_tracked_list_is_bookkeeping():
    layer = keras.layers.Identity()
    layer.items = [1]
    assert vars(layer.items).keys() == keras_compat.OBJECT_BOOKKEEPING - keras_compat.BOOKKEEPING


def test_a_memmap_keeps_its_mapping_in_an_attribute(tmp_path):
    array = np.memmap(tmp_path / "values", dtype="uint8", mode="w+", shape=4)
    (name,) = MEMMAP_BOOKKEEPING
    assert vars(array)[name] is array.base
