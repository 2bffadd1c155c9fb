"""A parameter that changes the step reaches every engine, and keeps recordings and stacks apart."""

import dataclasses
import inspect
from functools import partial

from skorch_keras_accel import KerasClassifier, KerasTransformer, vectorized
from skorch_keras_accel._fit.plan import StepSettings
from skorch_keras_accel._tracing import cache
from skorch_keras_accel._tracing.stacking import stack

import keras
import pytest
from helpers import (
    On,
    TorchNet,
    classification,
    classifier,
    distance,
    torch_net,
)
from sklearn.utils.parallel import Parallel, delayed
from skorch import NeuralNetClassifier

X, y = classification(64)

#: Parameters that change what a step computes, each with a value other than its default.
STEP_PARAMETERS = {"allow_nan": True, "mixed_precision": "bf16", "sync_batchnorm": True}
#: Parameters that change the gradients or the update, in `_fit/update.py`.
UPDATE_PARAMETERS = {"gradient_accumulation_steps": 2}
CHANGES = STEP_PARAMETERS | UPDATE_PARAMETERS

#: All other parameters, by the reason that the tests below need not try them.
OTHER_PARAMETERS = {
    "is in StepSettings, but has no second value that is traced on a CPU": "device engine",
    "is settled into other parameters": "accelerator",
    "builds an object that the key of a recording describes": (
        "module criterion metrics ignore_label predict_nonlinearity"
    ),
    "builds the optimizer, whose settings a stack keeps for each net": "optimizer lr",
    "is in the key of a recording by itself, and rules out a stack": "compile",
    "rules out chunks and stacks": "num_processes distribution steps_per_epoch",
    "decides which rows and weights a step is given": (
        "batch_size train_split iterator_train iterator_valid dataset class_weight random_state"
    ),
    "does not reach a training step": (
        "max_epochs callbacks callbacks__print_log__sink warm_start verbose use_caching "
        "torch_load_kwargs unwrap_after_train layer"
    ),
}


def test_each_parameter_is_known_to_change_the_step_or_not():
    parameters = set()
    for cls in (KerasClassifier, KerasTransformer, TorchNet):
        parameters |= inspect.signature(cls.__init__).parameters.keys() - {"self", "args", "kwargs"}
    listed = {*CHANGES, *" ".join(OTHER_PARAMETERS.values()).split()}
    assert parameters ^ listed == set(), "List each parameter in one of this file's tables."

    fields = {field.name for field in dataclasses.fields(StepSettings)}
    untried = fields - CHANGES.keys() - {"device", "autocast_options", "is_reference"}
    assert not untried, "A field of StepSettings belongs in STEP_PARAMETERS or UPDATE_PARAMETERS."


@pytest.mark.parametrize("name", CHANGES)
def test_a_net_does_not_borrow_the_recording_of_one_with_another_step(name, recordings):
    classifier(max_epochs=4).fit(X, y)
    n_recorded = len(recordings)
    classifier(max_epochs=4).fit(X, y)
    assert len(recordings) == n_recorded > 0

    other = classifier(max_epochs=4, **{name: CHANGES[name]}).fit(X, y)
    has_borrowed = other.engine_ == "traced" and len(recordings) == n_recorded
    assert not has_borrowed, f"Make {name} a field of StepSettings."


@pytest.mark.parametrize("name", CHANGES)
def test_nets_with_different_steps_do_not_share_a_stack(name, monkeypatch):
    sizes = []
    make_stack = stack.Stack.__init__

    def count_members(self, members, **kwargs):
        sizes.append(len(members))
        make_stack(self, members, **kwargs)

    monkeypatch.setattr(stack.Stack, "__init__", count_members)
    plain = [classifier(max_epochs=4) for _ in range(4)]
    others = [classifier(max_epochs=4, **{name: CHANGES[name]}) for _ in range(4)]
    with vectorized(progress=False):
        Parallel()(delayed(net.fit)(X, y) for net in [*plain, *others])
    assert max(sizes) == 4, f"Make {name} a field of StepSettings."


@pytest.mark.parametrize("name", CHANGES)
def test_chunks_make_the_same_updates_as_single_steps(name):
    params = {"max_epochs": 4, name: CHANGES[name]}
    free = classifier(**params).fit(X, y)
    cache.clear()
    each_batch = On("on_batch_end", lambda net, **kwargs: None)
    single_steps = classifier(callbacks=[each_batch], **params).fit(X, y)
    assert distance(free, single_steps) < 1e-6, f"Add {name} to FitPlan.update_settings."


@pytest.mark.parametrize("name", UPDATE_PARAMETERS)
@pytest.mark.parametrize("make", [partial(classifier, engine="eager"), classifier, torch_net])
def test_a_parameter_of_the_update_changes_the_weights(name, make):
    plain = make(max_epochs=4).fit(X, y)
    other = make(max_epochs=4, **{name: CHANGES[name]}).fit(X, y)
    assert distance(plain, other) > 1e-4


class UpdatingModel(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


class UpdatingNet(TorchNet):
    def train_step(self, batch):
        return NeuralNetClassifier.train_step(self, batch)


@pytest.mark.parametrize("name", UPDATE_PARAMETERS)
def test_a_train_step_that_updates_by_itself_refuses_a_parameter_of_the_update(name):
    model = UpdatingModel([keras.Input((6,)), keras.layers.Dense(3)])
    for net in (classifier(model), torch_net(UpdatingNet)):
        with pytest.raises(ValueError, match=f"cannot be combined with {name}"):
            net.set_params(**{name: CHANGES[name]}).fit(X, y)
