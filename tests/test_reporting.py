"""What a net shows of itself: `LivePlot`, trackers and the HTML view."""

import pickle
import re
import sys

from skorch_keras_accel.callbacks import LivePlot, ResumeCheckpoint

import keras
import matplotlib.image
import numpy as np
import pytest
from accelerate import Accelerator
from helpers import On, classification, classifier, torch_net
from matplotlib.figure import Figure
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr
from skorch.callbacks import EarlyStopping, EpochScoring
from skorch.dataset import ValidSplit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

X, y = classification()
#: Stops in the second epoch, before the callbacks that follow it have run.
IMPATIENT = {"patience": 1, "threshold": 10}


@pytest.fixture
def drawings(monkeypatch, tmp_path):
    """Collect the curves of each figure that is saved, by the title of their panel."""
    found, save = [], Figure.savefig

    def savefig(figure, *args, **kwargs):
        lines = {axes.get_title(): axes.get_lines() for axes in figure.axes}
        found.append({k: {x.get_label(): list(x.get_ydata()) for x in v} for k, v in lines.items()})
        save(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", savefig)
    monkeypatch.chdir(tmp_path)
    return found


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_plot_grows_with_each_epoch_in_a_file(make, drawings, tmp_path):
    score = EpochScoring("accuracy", on_train=True, name="train_hits")
    net = make(callbacks=[LivePlot(interval=0), score]).fit(X, y)
    assert [len(each["hits"]["train_hits"]) for each in drawings] == [1, 2, 2]
    assert drawings[-1]["loss"] == {"train_loss": net.history[:, "train_loss"]}
    assert [path.name for path in tmp_path.iterdir()] == ["live_plot.png"]
    assert matplotlib.image.imread("live_plot.png").std() > 0.05


def test_a_plot_waits_for_its_interval_but_shows_the_end(drawings, tmp_path):
    plot = LivePlot(["valid_loss", "train_loss"], "plots/run.svg", interval=1000)
    net = classifier(callbacks=[EarlyStopping(**IMPATIENT), plot], max_epochs=9).fit(X, y)
    assert len(drawings) == 2
    assert drawings[-1] == {"loss": {key: net.history[:, key] for key in plot.keys}}
    assert "<svg" in (tmp_path / "plots/run.svg").read_text()
    for copy in (clone(net), pickle.loads(pickle.dumps(net))):
        copy.set_params(max_epochs=1).partial_fit(X, y)
    assert [len(each["loss"]["train_loss"]) for each in drawings[2:]] == [1, 1, 3, 3]


def test_adding_a_plot_does_not_start_a_run_anew(drawings):
    classifier(callbacks=[ResumeCheckpoint(".")]).fit(X, y)
    classifier(callbacks=[ResumeCheckpoint("."), LivePlot()]).fit(X, y)
    assert [len(each["loss"]["train_loss"]) for each in drawings] == [2]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"keys": "train_loss"}, "keys must be a list"),
        ({"keys": ["loss"]}, r"cannot draw \['loss'\].*train_loss"),
        ({"path": "plot.txt"}, "path must end in"),
        ({"interval": -1}, "interval must be"),
    ],
)
def test_bad_settings_of_a_plot_are_named(params, message, drawings):
    with pytest.raises(ValueError, match=message):
        classifier(callbacks=[LivePlot(**params)]).fit(X, y)


def test_a_plot_without_matplotlib_is_refused_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    net = classifier(callbacks=[LivePlot()])
    with pytest.raises(ImportError, match="pip install matplotlib"):
        net.fit(X, y)
    assert not net.initialized_


@pytest.mark.parametrize(
    ("make", "params"),
    [
        (classifier, {"metrics": ["accuracy"]}),
        (torch_net, {"train_split": ValidSplit(4), "num_processes": 2}),
    ],
)
def test_epochs_reach_the_trackers_of_the_accelerator(make, params, tmp_path):
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    own = On("on_epoch_end", lambda net, **_: net.history.record("own", np.float32(0.25)))
    net = make(accelerator=accelerator, callbacks=[own, EarlyStopping(**IMPATIENT)], **params)
    net.set_params(max_epochs=9).fit(X, y)
    accelerator.end_training()

    events = EventAccumulator(str(tmp_path / "run")).Reload()
    keys = {"train_loss", "valid_loss", "valid_acc", "dur", "own"}
    keys |= {"train_accuracy", "valid_accuracy"} if "metrics" in params else set()
    assert set(events.Tags()["scalars"]) == keys
    for key in keys:
        assert [each.step for each in events.Scalars(key)] == [1, 2]
        logged = [each.value for each in events.Scalars(key)]
        np.testing.assert_allclose(logged, net.history[:, key], rtol=1e-6)


def test_trackers_that_were_never_started_are_pointed_out(tmp_path):
    accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
    with pytest.warns(UserWarning, match="init_trackers"):
        classifier(accelerator=accelerator).fit(X, y)


def view(net):
    """Return the text after scikit-learn's own diagram."""
    return re.sub("<.*?>", "", net._repr_mimebundle_()["text/html"].rpartition("</body>")[2])


def test_the_html_view_of_a_fitted_net():
    net = classifier(mixed_precision="bf16", device="cpu", max_epochs=3)
    assert not view(net)
    # 6 * 8 + 8 + 8 * 3 + 3 weights of four bytes.
    assert view(net.fit(X, y)).split(" &middot; ") == [
        "Size 83 weights, 332 B",
        "Device cpu",
        "Precision float32, mixed with bf16",
        "Engine traced",
    ]
    assert "Engine eager, because a fit of fewer" in view(net.set_params(max_epochs=1).fit(X, y))
    assert "Size 83 weights" in view(torch_net().fit(X, y))
    in_pipeline = estimator_html_repr(make_pipeline(net))
    assert "83 weights" in in_pipeline
    assert "cuda_dependent" not in in_pipeline
    with config_context(display="text"):
        assert list(net._repr_mimebundle_()) == ["text/plain"]


def test_the_html_view_names_a_keras_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert "float32, mixed_bfloat16" in view(classifier().initialize(X, y))
    finally:
        keras.config.set_dtype_policy("float32")
