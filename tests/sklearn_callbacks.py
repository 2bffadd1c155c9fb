"""Callbacks for `set_callbacks`, and the spellings that differ between scikit-learn's versions."""

import time

import sklearn
from sklearn.callback import FitCallback, ScoringMonitor

OLD_SKLEARN = sklearn.__version__.startswith("1.9.")


def monitor(scoring="neg_log_loss"):
    name = "scoring" if OLD_SKLEARN else "scoring_train"
    return ScoringMonitor(**{name: {"score": scoring}})


def logged(monitor, task_name="epoch"):
    """Return the rows of a monitor's latest log for one kind of task."""
    log = monitor.get_logs()
    rows = log.data if OLD_SKLEARN else log.train_scores
    return [row for row in rows if row["task_name"] == task_name]


def scores(monitor, task_name="epoch"):
    return [row["score"] for row in logged(monitor, task_name)]


class Recorder(FitCallback):
    """Notes each hook, and keeps what each task ends with. It may ask to stop after an epoch."""

    def __init__(self, last_epoch=None):
        self.last_epoch = last_epoch
        self.events = []
        self.fitted = []
        self.data = []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name} {context.task_id}")

    def on_fit_task_end(self, estimator, context, *, X=None, y=None, fitted_estimator=None):
        self.events.append(f"end {context.task_name} {context.task_id}")
        self.fitted.append(fitted_estimator)
        self.data.append((X, y))
        return context.task_name == "epoch" and context.task_id == self.last_epoch


class Acts(FitCallback):
    """Calls `function(estimator)` as each epoch begins and as it ends."""

    def __init__(self, function):
        self.function = function

    def on_fit_task_begin(self, estimator, context):
        if context.task_name == "epoch":
            self.function(estimator)

    def on_fit_task_end(self, estimator, context):
        self.on_fit_task_begin(estimator, context)


class SlowsDown(FitCallback):
    """After its nth epoch, multiplies the optimizer's rate by `factor` to the power of n."""

    def __init__(self, factor):
        self._factor = factor
        self.start_time = None

    def setup(self, estimator, context):
        self.start_time = time.time()
        self.n_epochs = 0

    def on_fit_task_end(self, estimator, context):
        if context.task_name == "epoch":
            self.n_epochs += 1
            estimator.optimizer_.param_groups[0]["lr"] *= self._factor**self.n_epochs


def events_of_fit(n_epochs):
    epochs = [f"{hook} epoch {epoch}" for epoch in range(n_epochs) for hook in ("begin", "end")]
    return ["setup", "begin fit 0", *epochs, "end fit 0", "teardown"]
