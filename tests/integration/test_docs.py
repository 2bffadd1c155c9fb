"""The examples of the README and the manual."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import matplotlib
import pytest
import sklearn
from distributed import LocalCluster
from helpers import OLD_KERAS
from sklearn.base import is_classifier

matplotlib.use("agg")
ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(codes, **names):
    """Run examples as the cells of a notebook, whose functions can be found in `__main__`."""
    main = ModuleType("__main__")
    vars(main).update(names)
    with sklearn.config_context(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", main)
        for code in codes:
            exec(code, vars(main))
    return vars(main)


@pytest.mark.slow
def test_the_examples_of_the_readme_run_and_learn():
    names = run(examples("README.md"))
    table = names["table"]
    assert names["classifier"].score(table.drop(columns="species"), table["species"]) > 0.9
    assert names["search"].best_score_ > 0.8
    assert names["net"].score(names["X"].astype("float32"), names["y"]) > 0.8


@pytest.mark.parametrize("page", sorted(p.name for p in ROOT.glob("docs/*.md") if examples(p)))
@pytest.mark.slow
def test_the_examples_of_a_page_run_and_learn(page, tmp_path, monkeypatch):
    if page == "large-models.md" and OLD_KERAS:
        pytest.skip("tensor parallelism needs Keras 3.16")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        given = {}
        if page == "searching.md":
            options = {"processes": False, "dashboard_address": None, "host": "127.0.0.1"}
            cluster = LocalCluster(n_workers=1, threads_per_worker=1, protocol="tcp://", **options)
            given["address"] = stack.enter_context(cluster).scheduler_address
        names = run([*examples("docs/index.md"), *examples(f"docs/{page}")], **given)
    assert is_classifier(names["net"])
    assert names["net"].score(names["X"], names["y"]) > 0.5
