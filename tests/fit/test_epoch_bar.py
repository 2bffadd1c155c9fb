"""The progress bar of a long epoch."""

import io
import re
from contextlib import redirect_stdout

from skorch_keras_accel._fit import epoch_bar

import pytest
from helpers import On, assert_same_weights, classification, classifier, torch_net
from skorch.callbacks import ProgressBar

X, y = classification(160)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow(monkeypatch):
    """Make every epoch count as a long one."""
    monkeypatch.setattr(epoch_bar, "DELAY", 0)
    monkeypatch.setattr(epoch_bar, "INTERVAL", 0)


def printed(net, stream=Terminal):
    with redirect_stdout(out := stream()):
        net.fit(X, y)
    return out.getvalue()


def on_screen(text):
    """Return the lines that a terminal is left with."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


@pytest.mark.parametrize(
    "make", [classifier, torch_net, lambda **params: classifier(engine="eager", **params)]
)
def test_a_long_epoch_shows_a_bar_that_makes_way_for_its_line(make, slow):
    net = make(verbose=1, max_epochs=3)
    text = printed(net)
    last = re.findall(r"Epoch 3: .*?(\d+)/20 \[[\d:]+<[\d:]+, .*?train_loss=([\d.]+)", text)
    assert [int(done) for done, _ in last] == list(range(1, 21))
    assert float(last[-1][1]) == pytest.approx(net.history[-1, "train_loss"], abs=1e-4)
    assert [line.split()[0] for line in on_screen(text)[2:-1]] == ["1", "2", "3"]
    assert "Epoch" not in "".join(on_screen(text))
    assert_same_weights(net, make(max_epochs=3).fit(X, y))


def test_the_bar_goes_on_through_validation(slow):
    assert re.search(r"20/20 .*valid_loss=", printed(classifier(verbose=1, train_split=0.2)))


def test_the_bar_is_wiped_after_an_error(slow):
    net = classifier(verbose=1, callbacks=[On("on_batch_end", lambda *_, **__: 1 / 0)])
    with redirect_stdout(out := Terminal()), pytest.raises(ZeroDivisionError):
        net.fit(X, y)
    assert "Epoch 1" in out.getvalue()
    assert on_screen(out.getvalue()) == [""]


def test_files_quiet_nets_and_skorchs_bar_get_none(slow):
    assert "\r" not in printed(classifier(verbose=1), io.StringIO)
    assert printed(classifier()) == ""
    assert "\r" not in printed(classifier(verbose=1, callbacks__print_log__sink=id))
    assert "Epoch" not in printed(classifier(verbose=1, callbacks=[ProgressBar()]))


def test_a_short_epoch_gets_none(monkeypatch):
    monkeypatch.setattr(epoch_bar, "DELAY", 3600)
    assert "\r" not in printed(classifier(verbose=1))
