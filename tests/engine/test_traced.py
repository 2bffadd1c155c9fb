"""The traced engine against the eager one."""

import pytest
import torch
from architectures import FLAT, SEEDED, SEQUENCE, around, stack
from engines import X, both_engines, y
from helpers import assert_same_weights, classifier, distance, run_python
from hypothesis import given
from hypothesis import strategies as st
from keras import layers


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
    assert_same_weights(net, classifier(module__norm=True, engine="traced").fit(X[:40], y[:40]))
    with pytest.raises(ValueError, match="compile=True"):
        classifier(compile=True, engine="eager").fit(X, y)


def test_inductor_gives_the_same_weights():
    params = {"module": around(layers.BatchNormalization), "optimizer": "sgd", "lr": 0.1}
    compiled, eager = classifier(**params, compile=True), classifier(**params, engine="eager")
    assert_same_weights(compiled.fit(X[:40], y[:40]), eager.fit(X[:40], y[:40]), 2e-5)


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
