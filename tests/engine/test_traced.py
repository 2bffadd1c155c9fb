"""The traced engine against the eager one."""

from unittest import mock

from skorch_keras_accel._keras.kernels import dense

import keras
import numpy as np
import pytest
import torch
from architectures import FLAT, SEEDED, SEQUENCE, stack
from engines import X, both_engines, y
from helpers import On, assert_same_weights, classifier, distance, run_python
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from sklearn.base import clone
from skorch.callbacks import EpochScoring


def test_replays_run_no_python_of_the_model(recordings):
    net = classifier(max_epochs=10, module__norm=True, module__dropout=0.2, train_split=0.25)
    net.set_params(metrics=["accuracy"]).fit(X, y)
    assert (net.engine_, net.engine_reason_) == ("traced", None)
    # Two for each of four batch shapes, less one where the same code has repeated itself already.
    assert len(recordings) == 7


@pytest.mark.parametrize("name", SEQUENCE | SEEDED)
def test_keras_layers_are_traced(name):
    assert (
        both_engines(stack([name], []), engine="traced", max_epochs=3, lr=0.01).engine_ == "traced"
    )


@given(
    sequence=st.lists(
        st.sampled_from(["conv", "separable", "pool", "group norm", *SEEDED]), max_size=2
    ),
    flat=st.lists(st.sampled_from(sorted(FLAT)), max_size=4),
    batch_size=st.sampled_from([8, 12, 44]),
    steps=st.integers(1, 3),
    split=st.sampled_from([None, 0.25]),
)
def test_generated_architectures_agree(sequence, flat, batch_size, steps, split):
    params = {"batch_size": batch_size, "gradient_accumulation_steps": steps, "train_split": split}
    net = both_engines(stack(sequence, flat), engine="traced", lr=0.01, metrics=["acc"], **params)
    assert net.engine_ == "traced"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_traced(precision):
    params = {"optimizer": torch.optim.SGD, "lr": 0.1}
    half = both_engines(engine="traced", mixed_precision=precision, **params)
    assert 1e-6 < distance(half, both_engines(**params)) < 0.05


def test_compile_gives_the_same_weights():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    net = classifier(compile=True, compile__backend=backend, module__norm=True).fit(X[:40], y[:40])
    assert len(graphs) == 1
    assert any("sqrt" in str(node.target) for node in graphs[0].graph.nodes)  # Adam's update.
    traced = classifier(module__norm=True, engine="traced").fit(X[:40], y[:40])
    assert_same_weights(net, traced, 1e-6)
    with pytest.raises(ValueError, match="compile=True"):
        classifier(compile=True, engine="eager").fit(X, y)


OPTIMIZERS = [
    keras.optimizers.Adam(0.01, beta_1=0.6, beta_2=0.8, epsilon=0.01),
    keras.optimizers.AdamW(0.01, weight_decay=2.0),
    keras.optimizers.SGD(0.1, weight_decay=0.1),
    keras.optimizers.SGD(0.1, momentum=0.8),
    keras.optimizers.SGD(0.1, momentum=0.8, nesterov=True),
    keras.optimizers.RMSprop(0.01, rho=0.7, epsilon=0.01),
    keras.optimizers.RMSprop(0.01, momentum=0.5),
    keras.optimizers.Adam(0.01, clipnorm=0.1),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_compiled_update_equals_keras_and_follows_the_learning_rate(optimizer):
    graphs = []
    halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    params = {"optimizer": optimizer, "max_epochs": 3, "callbacks": [halving]}
    eager = classifier(**params, engine="eager").fit(X[:40], y[:40])
    net = classifier(**params, compile=True, compile__backend=lambda g, _: graphs.append(g) or g)
    assert_same_weights(net.fit(X[:40], y[:40]), eager, 1e-5)
    assert len(graphs) == 1
    states = ([v.numpy() for v in each.module_.optimizer.variables] for each in (net, eager))
    assert_same_weights(*states, 1e-5)


@pytest.mark.parametrize("sequence", [["conv", "gru"], ["lstm"]], ids=str)
def test_inductor_gives_the_same_weights_and_scores(sequence):
    scoring = EpochScoring("neg_log_loss", on_train=True, name="score")
    params = {"module": stack(sequence, ["batch norm"]), "optimizer": "sgd", "lr": 0.1}
    params |= {"callbacks": [scoring], "optimizer__momentum": 0.5}
    with mock.patch.multiple(dense, PREFERS_ONEDNN=True, FEWEST_ROWS=1, FEWEST_PRODUCTS=1):
        compiled = classifier(**params, compile=True, compile__backend="inductor")
        compiled.fit(X[:40], y[:40])
    eager = classifier(**params, engine="eager").fit(X[:40], y[:40])
    assert_same_weights(compiled, eager, 2e-5)
    np.testing.assert_allclose(compiled.history[:, "score"], eager.history[:, "score"], atol=2e-5)


def long_loop(input_shape, n_outputs):
    steps = layers.RepeatVector(200), layers.SimpleRNN(2), layers.Dense(n_outputs)
    return keras.Sequential([keras.Input(input_shape), *steps])


def test_a_long_step_is_recorded_only_for_a_long_fit(recordings, monkeypatch):
    net = classifier(long_loop, max_epochs=4).fit(X[:32], y[:32])
    assert (net.engine_, len(recordings)) == ("eager", 1)
    assert "too few steps are left to pay" in net.engine_reason_
    monkeypatch.setattr("skorch_keras_accel._keras.plan.MANY_STEPS", 16)
    longer = clone(net).fit(X[:32], y[:32])
    assert longer.engine_ == "traced"
    assert_same_weights(longer, net)


def test_validation_in_chunks_equals_validation_by_batch():
    logs = []
    last = keras.callbacks.LambdaCallback()
    last.on_test_end = lambda given: logs.append(given)
    scoring = EpochScoring("neg_log_loss", name="score")
    params = {"train_split": 0.6, "metrics": ["acc"], "batch_size": 4, "module__norm": True}
    nets = [
        classifier(**params, max_epochs=4, callbacks=[scoring, last, *more]).fit(X, y)
        for more in ([], [On("on_batch_begin", lambda *_, **__: None)])
    ]
    for net in nets:
        for row in net.history:
            del row["dur"]
    assert list(nets[0].history) == list(nets[1].history)
    assert logs[:4] == logs[4:]
    np.testing.assert_allclose(
        [each["loss"] for each in logs[:4]], nets[0].history[:, "valid_loss"]
    )


def test_without_a_compiler_the_step_is_traced_with_a_warning():
    code = """
        import pytest
        from helpers import assert_same_weights, classification, classifier

        with pytest.warns(UserWarning, match="compile=True needs a C.. compiler"):
            net = classifier(compile=True, device="cpu").fit(*classification())
        assert_same_weights(net, classifier(device="cpu").fit(*classification()))
        print(net.engine_)
    """
    assert run_python(code, CXX="no-such-compiler") == "traced\n"
