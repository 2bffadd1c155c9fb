"""Where the log of epochs is printed, and how it is turned off."""

import pytest
from accelerate import Accelerator
from helpers import torch_net
from marks import both_nets
from torch_loops import X, y


class TestLog:
    def test_goes_to_the_accelerator(self):
        lines = []

        class Loud(Accelerator):
            def print(self, text):
                lines.append(text)

        torch_net(accelerator=Loud(), verbose=1).fit(X, y)
        assert "train_loss" in lines[0]
        assert len(lines) == 4

    @both_nets
    @pytest.mark.parametrize("accelerator", [lambda: None, Accelerator])
    def test_is_silent_at_verbose_0(self, make, accelerator, capsys):
        net = make(accelerator=accelerator()).fit(X, y)
        assert capsys.readouterr().out == ""
        net.set_params(verbose=1).partial_fit(X, y)
        assert "train_loss" in capsys.readouterr().out

    @both_nets
    def test_sink_can_be_overridden(self, make, capsys):
        lines = []
        make(accelerator=Accelerator(), verbose=1, callbacks__print_log__sink=lines.append).fit(
            X, y
        )
        assert len(lines) == 4
        assert capsys.readouterr().out == ""

    @both_nets
    def test_can_be_removed(self, make, capsys):
        make(verbose=1, callbacks__print_log=None).fit(X, y)
        make(verbose=1, callbacks="disable").fit(X, y)
        assert capsys.readouterr().out == ""
