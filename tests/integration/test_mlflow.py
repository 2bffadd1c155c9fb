"""MLflow, with a store in a temporary folder."""

import re
from pathlib import Path

import mlflow
import numpy as np
import pytest
from accelerate import Accelerator
from helpers import classification, classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

pytestmark = pytest.mark.slow
MANUAL = Path(__file__).parents[2] / "docs/shipping.md"
X, y = classification()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")


def test_a_logged_pipeline_comes_back():
    pipe = make_pipeline(StandardScaler(), classifier()).fit(X, np.array(list("abc"))[y])
    trusted = ["helpers.mlp", *re.findall(r'^    "([\w.]+)",$', MANUAL.read_text(), re.MULTILINE)]
    with mlflow.start_run():
        # Inferring the requirements starts an interpreter. The manual's example covers that.
        info = mlflow.sklearn.log_model(
            pipe, name="model", skops_trusted_types=trusted, pip_requirements=["scikit-learn"]
        )
    loaded = mlflow.sklearn.load_model(info.model_uri)
    np.testing.assert_array_equal(loaded.predict_proba(X), pipe.predict_proba(X))
    np.testing.assert_array_equal(
        mlflow.pyfunc.load_model(info.model_uri).predict(X), pipe.predict(X)
    )


def test_the_epochs_reach_a_run_through_the_accelerator():
    accelerator = Accelerator(log_with="mlflow")
    accelerator.init_trackers("digits")
    run = mlflow.active_run().info.run_id
    net = classifier(accelerator=accelerator, train_split=0.25).fit(X, y)
    accelerator.end_training()
    for name in ("train_loss", "valid_acc"):
        curve = mlflow.MlflowClient().get_metric_history(run, name)
        assert [(each.step, each.value) for each in curve] == net.history[:, ("epoch", name)]
