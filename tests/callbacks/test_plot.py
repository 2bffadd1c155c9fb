"""`LivePlot` draws the history as it grows."""

import pickle
import sys

from skorch_keras_accel.callbacks import LivePlot, ResumeCheckpoint

import matplotlib.image
import pytest
from helpers import classification, classifier, torch_net
from matplotlib.figure import Figure
from sklearn.base import clone
from skorch.callbacks import EarlyStopping, EpochScoring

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
    assert [len(drawing["hits"]["train_hits"]) for drawing in drawings] == [1, 2, 2]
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
    assert [len(drawing["loss"]["train_loss"]) for drawing in drawings[2:]] == [1, 1, 3, 3]


def test_adding_a_plot_does_not_start_a_run_anew(drawings):
    classifier(callbacks=[ResumeCheckpoint(".")]).fit(X, y)
    classifier(callbacks=[ResumeCheckpoint("."), LivePlot()]).fit(X, y)
    assert [len(drawing["loss"]["train_loss"]) for drawing in drawings] == [2]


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
