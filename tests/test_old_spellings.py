"""Scripts for Keras, SciKeras and `keras.wrappers` get the new spelling at each stop."""

import copy
import inspect
import pickle

from skorch_keras_accel import KerasClassifier, KerasNet, KerasRegressor, KerasTransformer
from skorch_keras_accel._fit.running import running_fit
from skorch_keras_accel._utils import old_spellings

import keras
import numpy as np
import pytest
from helpers import QUIET, On, classification, classifier, linear_mlp, mlp
from keras.callbacks import EarlyStopping, LearningRateScheduler, TerminateOnNaN
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from skorch.history import History

X, y = classification(n=24)
NETS = [KerasNet, KerasClassifier, KerasRegressor, KerasTransformer]


@pytest.fixture(scope="module")
def net():
    return classifier(metrics=["accuracy"], train_split=0.25).fit(X, y)


# Parameters


@pytest.mark.parametrize("name", ["model", "build_fn"])
@pytest.mark.parametrize("cls", NETS)
def test_the_constructor_names_module(cls, name):
    with pytest.raises(TypeError, match=f"{cls.__name__} needs .*module= in place of {name}="):
        cls(**{name: mlp}, epochs=3)
    assert inspect.signature(cls).parameters["module"].default is inspect.Parameter.empty
    assert clone(cls(module=mlp)).module is mlp


PARAMETERS = {
    "loss": "'criterion'",
    "loss__from_logits": "'criterion__from_logits'",
    "loss__0__from_logits": "instances of the losses",
    "model__hidden": "'module__hidden'",
    "validation_split": "'train_split'.*at random",
    "validation_batch_size": "'iterator_valid__batch_size'",
    "validation_freq": "Remove it",
    "run_eagerly": "engine='eager'",
    "metrics__0__name": "an instance",
    "optimizer__learning_rate__decay_rate": "instance of the schedule",
    "fit__epochs": "'max_epochs'",
    "fit__batch_size": "'batch_size'",
    "fit__validation_data": "X_val",
    "fit__callbacks__0__patience": "callbacks__<name>__<argument>",
    "predict__batch_size": "iterator_valid__batch_size",
    "compile__loss": "'criterion'",
    "compile__optimizer": "'optimizer'",
    "compile__loss_weights": "model.compile in the build function",
    "score__normalize": "make_scorer",
}


@pytest.mark.parametrize(("name", "advice"), PARAMETERS.items())
def test_an_old_parameter_gets_advice_from_fit_and_from_set_params(name, advice):
    with pytest.raises(ValueError, match=f"'{name}'.*{advice}"):
        classifier(**{name: 1}).fit(X, y)
    with pytest.raises(ValueError, match=f"'{name}'.*{advice}"):
        classifier().set_params(**{name: 1})


def test_each_new_name_is_a_parameter():
    net = classifier()
    for new in old_spellings.RENAMED.values():
        assert new.name.partition("__")[0] in net.get_params()


def test_one_error_names_all_old_parameters():
    net = classifier(epochs=2, model_kwargs={"hidden": 3}, fit_kwargs={"shuffle": False})
    with pytest.raises(ValueError, match=r"(?s)max_epochs.*module__hidden.*iterator_train__shuf"):
        net.fit(X, y)


def test_a_grid_with_an_old_name_fails_before_any_fit():
    with pytest.raises(ValueError, match=r"^Invalid parameter 'model__hidden'.*'module__hidden'"):
        GridSearchCV(classifier(), {"model__hidden": [2, 3]}, cv=2).fit(X, y)


def test_a_bare_name_is_for_the_build_function_if_that_takes_it():
    with pytest.raises(ValueError, match="'module__learning_rate'"):
        classifier(lambda learning_rate: None, learning_rate=0.1).fit(X, y)
    with pytest.raises(ValueError, match="write module__units"):
        classifier(lambda **kwargs: None, units=3).fit(X, y)


def test_an_assigned_old_name_is_refused_unless_a_subclass_may_read_it():
    class Own(KerasClassifier):
        def __init__(self, module, epochs=1, **kwargs):
            super().__init__(module, **kwargs)
            self.epochs = epochs

        def fit(self, X, y):
            self.model_ = "the subclass's own"
            return super().fit(X, y, epochs=self.epochs)

    own = Own(mlp, epochs=1, **QUIET).fit(X, y)
    assert len(own.history) == 1
    assert own.model_ == "the subclass's own"

    net = classifier()
    net.epochs = 1
    with pytest.raises(ValueError, match="'max_epochs'"):
        net.fit(X, y)


def test_the_hooks_of_a_scikeras_subclass_are_refused():
    class Subclass(KerasClassifier):
        target_encoder = property(lambda self: None)

        def _keras_build_fn(self): ...

    with pytest.raises(TypeError, match=r"_keras_build_fn a function.*as module"):
        Subclass()
    with pytest.raises(TypeError, match=r"target_encoder.*TransformedTargetRegressor"):
        Subclass(mlp).fit(X, y)


# Build functions

BUILDERS = {
    "meta": (lambda meta: None, "input_shape.*n_classes"),
    "meta that may be None": (lambda meta=None: meta["n_classes_"], "input_shape"),
    "meta in kwargs": (lambda **kwargs: kwargs["meta"], "input_shape"),
    "compile_kwargs": (lambda compile_kwargs: None, "Remove SciKeras's compile_kwargs"),
    "params": (lambda params: None, "module__<argument>.*module__params"),
    "keras.wrappers": (lambda X, y: None, "(?s)input_shape.*n_outputs"),
}


@pytest.mark.parametrize(("build", "advice"), BUILDERS.values(), ids=BUILDERS)
def test_a_build_function_for_another_wrapper_gets_advice(build, advice):
    with pytest.raises((TypeError, KeyError), match=advice):
        classifier(build).fit(X, y)


def test_a_build_function_may_have_its_own_argument_of_an_old_name():
    net = classifier(lambda meta, params=None: mlp((6,), 3, hidden=meta), module__meta=5)
    assert net.initialize(X, y).module_.get_layer("hidden").units == 5


# Callbacks

CALLBACKS = {
    "dict": ({"callbacks": {"stop": EarlyStopping}}, r"=\[\('stop', EarlyStopping\(...\)\)\]"),
    "single": ({"callbacks": EarlyStopping}, r"callbacks=\[EarlyStopping\(...\)\]"),
    "nested": ({"callbacks": [[EarlyStopping(), TerminateOnNaN()]]}, "one flat list"),
    "class with arguments": ({"callbacks": [LearningRateScheduler]}, "'schedule'. Pass an inst"),
    "by position": (
        {"callbacks": [EarlyStopping], "callbacks__0__patience": 2},
        "callback 0 .*'EarlyStopping'.*callbacks__<name>__<argument>",
    ),
    "for all": (
        {"callbacks": [EarlyStopping], "callbacks__patience": 2},
        "callback patience .*callbacks__<name>__<argument>",
    ),
}


@pytest.mark.parametrize(("params", "advice"), CALLBACKS.values(), ids=CALLBACKS)
def test_scikeras_forms_of_callbacks_get_advice(params, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        classifier(**params).fit(X, y)


def test_the_advised_form_of_callbacks_takes_routed_arguments():
    stop = EarlyStopping(monitor="loss", min_delta=1e9)
    net = classifier(callbacks=[("stop", stop)], callbacks__stop__patience=2, max_epochs=9)
    assert len(net.fit(X, y).history) == 3


# Arguments of methods


def test_one_error_names_all_arguments_of_keras_fit():
    with pytest.raises(TypeError, match=r"(?s)parameter callbacks.*train_split.*partial_fit"):
        classifier().fit(X, y, epochs=1, callbacks=[], validation_split=0.2, initial_epoch=1)


def test_an_overridden_step_does_not_swallow_arguments_of_keras_fit():
    class Own(KerasClassifier):
        def infer(self, x, **fit_params):
            return super().infer(x)

    with pytest.raises(TypeError, match="train_split"):
        Own(mlp).fit(X, y, validation_split=0.2)


def test_the_tables_cover_all_arguments_of_keras():
    def arguments(method):
        return inspect.signature(method).parameters.keys() - {"self", "y", "kwargs"}

    own = {"x", "epochs", "sample_weight"}
    assert arguments(keras.Model.fit) == {*own, *old_spellings.KERAS_FIT_ARGUMENTS}
    assert arguments(keras.Model.compile) == set(old_spellings.KERAS_COMPILE_ARGUMENTS)
    of_predicting = arguments(keras.Model.predict) | arguments(keras.Model.evaluate)
    assert of_predicting == {"sample_weight", *old_spellings.PREDICT_ARGUMENTS}


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (KerasNet, "predict"),
        (KerasNet, "predict_proba"),
        (KerasNet, "evaluate"),
        (KerasClassifier, "predict"),
        (KerasClassifier, "predict_proba"),
        (KerasRegressor, "predict"),
        (KerasTransformer, "transform"),
    ],
)
def test_predicting_with_keras_arguments_gets_advice(cls, name):
    method = getattr(cls(linear_mlp), name)
    with pytest.raises(TypeError, match=f"(?s){name} .*'verbose'.*iterator_valid__batch_size"):
        method(X, verbose=0, batch_size=4)
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        method(X, other=0)
    assert inspect.signature(method).parameters.keys() <= {"X", "y", "sample_weight"}


def test_own_arguments_may_be_named(net):
    np.testing.assert_array_equal(net.predict(X=X), net.predict(X))
    assert net.evaluate(X=X, y=y) == net.evaluate(X, y)


# Attributes and the history


def test_an_old_attribute_gets_advice_and_stays_absent(net):
    with pytest.raises(AttributeError, match=r"'model_'.*module_"):
        _ = net.model_
    for name in old_spellings.NET_ATTRIBUTES:
        assert not hasattr(net, name)
        assert not hasattr(KerasClassifier, name)
        assert name not in dir(net)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("loss", "train_loss"),
        ("val_loss", "valid_loss"),
        ("accuracy", "train_accuracy"),
        ("val_acc", "valid_acc"),
        ("train_loss", "train_loss"),
    ],
)
def test_a_lookup_in_the_history_names_the_key(net, name, key):
    assert len(net.history[:, key]) == 2
    with pytest.raises(TypeError, match=rf"history\[:, '{key}'\]"):
        net.history_[name]
    with pytest.raises(TypeError, match=key):
        _ = name in net.history


def test_other_readings_of_keras_history_get_advice(net):
    with pytest.raises(KeyError, match="Did you mean 'valid_loss'"):
        net.history[:, "val_loss"]
    with pytest.raises(AttributeError, match="train_loss"):
        _ = net.history_.history
    with pytest.raises(TypeError, match="train_loss"):
        [net.history[key] for key in net.history]
    with pytest.raises(TypeError, match="set metrics"):
        net.history["auc"]
    with pytest.raises(TypeError, match="set train_split"):
        classifier(max_epochs=1).fit(X, y).history["val_loss"]


def test_the_history_is_stored_as_skorchs_and_still_advises_afterwards(net):
    assert isinstance(net.history, History)
    assert type(pickle.loads(pickle.dumps(net.history))) is History
    pickled = pickle.dumps(net)
    assert type(net.history).__name__.encode() not in pickled
    for twin in (pickle.loads(pickled), copy.deepcopy(net)):
        assert twin.history == net.history
        with pytest.raises(TypeError, match="train_loss"):
            twin.history["loss"]
    assert clone(net).history is None


def test_the_history_does_not_hold_up_the_loop():
    reasons = []

    def note_reason(net, **kwargs):
        reasons.append(running_fit(net).plan.work_between_batches)

    classifier(max_epochs=1, callbacks=[On("on_epoch_end", note_reason)]).fit(X, y)
    assert reasons == [None]
