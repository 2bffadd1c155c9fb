"""examples/gpt2_lora.py with DistilGPT-2, which is downloaded. `make test-hub` runs this."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from helpers import assert_same_weights

pytest.importorskip("keras_hub")

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2_lora.py"


def test_gpt2_resumes_after_a_kill_and_its_adapters_are_loaded(monkeypatch, capsys):
    # A sharded step is slow on a CPU, so there are too few here to learn the facts by heart.
    arguments = ["--preset", "hf://distilbert/distilgpt2", "--epochs", "5"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    names = runpy.run_path(str(EXAMPLE), run_name="__main__")
    net = names["net"]
    loaded = names["loaded"]
    printed = capsys.readouterr().out

    first_run, second_run = printed.split("killed by SIGKILL")
    assert re.findall(r"^ +(\d) ", first_run, re.MULTILINE) == ["1", "2"]
    assert re.findall(r"^ +(\d) ", second_run, re.MULTILINE) == ["3", "4", "5"]

    # The file has each trainable weight, and Adam's two moments of it.
    n_bytes = 3 * sum(weight.value.nbytes for weight in net.module_.trainable_weights)
    megabytes = float(re.search(r"take (\S+) MB", printed)[1])
    assert megabytes == pytest.approx(n_bytes / 1e6, abs=0.2)
    assert megabytes < 12

    # The loaded net has its base from the hub, so the fit cannot have changed that.
    assert_same_weights(loaded, net, 0)
    assert loaded.evaluate(names["TEXTS"])["loss"] < net.history[0, "train_loss"] / 2
    sentences = net.module_.generate(list(names["FACTS"]), max_length=names["N_TOKENS"])
    assert printed.endswith("\n".join(sentences) + "\n")
