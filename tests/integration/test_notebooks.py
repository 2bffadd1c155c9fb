"""The notebooks, run in a real kernel, and what a net shows in one."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import environment

FOLDER = Path(__file__).parents[2] / "notebooks"
#: A last cell for each notebook.
CHECKS = {
    "1_quick_start": "assert pipe.score(X_test, y_test) > 0.93 and len(net.history) < 50",
    "2_table_search": "assert report.stacked == 24 and search.score(X_test, y_test) > 0.8",
    "3_images": "assert net.scaler_ and net.score(X_test, y_test) > 0.85 and difference < 1e-4",
    "4_processes": "assert len(net.history) == 8 and difference < 1e-4",
}
#: This notebook needs keras-hub and takes minutes. CONTRIBUTING.md says how to run it.
GPT2 = "5_gpt2_lora"


def run(sources, folder, timeout=300):
    """Run cells, and return the outputs of each."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = nbclient.NotebookClient(notebook, timeout=timeout, kernel_name="python3")
    client.execute(env=environment(OMP_NUM_THREADS="1"), cwd=folder)
    return [cell.outputs for cell in notebook.cells]


def shown(outputs, kind):
    return [each.data[kind] for each in outputs if kind in each.get("data", ())]


def printed(outputs, stream="stdout"):
    return "".join(each.text for each in outputs if each.get("name") == stream)


def test_every_notebook_is_checked():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == [*CHECKS, GPT2]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_a_notebook_runs_with_each_cell_run_twice(name, tmp_path):
    cells = nbformat.read(FOLDER / f"{name}.ipynb", 4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    twice = [each for source in sources for each in (source, source.replace('"bf16"', '"fp16"'))]
    outputs = run([*twice, CHECKS[name]], tmp_path)
    assert not "".join(printed(each, "stderr") for each in outputs)
    assert not list(tmp_path.iterdir())
    plots = [len(shown(each, "image/png")) for each in outputs]
    assert max(plots) == 1  # A live plot replaces itself.
    assert plots[:-1:2] == plots[1::2]

    if name == "2_table_search":
        assert sum(len(shown(x, "application/vnd.jupyter.widget-view+json")) for x in outputs) == 2
    if name == "4_processes":
        lines = [line.split() for each in outputs for line in printed(each).splitlines()]
        epochs = "".join(line[0] for line in lines if line and line[0].isdigit())
        assert epochs == "1234" + "1234" + "5678"
        assert plots == [0, 0, 1, 1, 1, 1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_gpt2_notebook_learns_its_facts(tmp_path):
    pytest.importorskip("keras_hub")
    cells = nbformat.read(FOLDER / f"{GPT2}.ipynb", 4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    check = "assert loaded.module_.generate(list(FACTS), max_length=N_TOKENS) == TEXTS"
    run([*sources, check], tmp_path, timeout=1500)


@pytest.mark.slow
def test_a_long_epoch_shows_one_bar_in_a_notebook_also_from_workers(tmp_path):
    cell = """
import time
from helpers import On, classification, classifier
wait = On("on_batch_end", lambda *args, **kwargs: time.sleep(0.3))
net = classifier(max_epochs=1, verbose=1, callbacks=[wait], num_processes={})
net = net.fit(*classification(96))
"""
    for outputs in run([cell.format(None), cell.format(2)], tmp_path):
        bar, _, log = printed(outputs).rpartition("\r")
        assert re.search(r"Epoch 1: .*/12 \[00:0\d<00:0\d, .*train_loss=", bar)
        assert "\n" not in bar
        assert log.split()[:2] == ["epoch", "train_loss"]
