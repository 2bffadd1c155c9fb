"""Which merge over processes fits a metric."""

from skorch_keras_accel._distributed.metric_trials import Call, Merge, try_metric

import keras
import pytest
import torch
from keras.metrics import MeanMetricWrapper
from launched import ErrorMetric, add_errors, batch_mean, batch_root, keep_largest


class Collecting(keras.Metric):
    def __init__(self):
        super().__init__()
        self.reset_state()

    def reset_state(self):
        self.errors = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.errors.append(y_true - y_pred)

    def result(self):
        return torch.cat(list(self.errors)).median()


def folding(fold):
    return lambda: ErrorMetric(fold, "error")


METRICS = {
    "sum": (folding(add_errors), {Merge.SUM}),
    "rows": (lambda: MeanMetricWrapper(lambda y, p: (y - p).abs()), {Merge.SUM}),
    "r2": (keras.metrics.R2Score, {Merge.SUM}),
    "auc": (keras.metrics.AUC, {Merge.SUM}),
    "mean of a batch": (lambda: MeanMetricWrapper(batch_mean), {Merge.MEAN}),
    "root of a batch": (lambda: MeanMetricWrapper(batch_root), set()),
    "maximum": (folding(keep_largest), set()),
    "minimum": (folding(lambda state, errors: torch.minimum(state, errors.min())), set()),
    "last batch": (folding(lambda state, errors: errors.sum()), set()),
    "moving mean": (folding(lambda state, errors: 0.9 * state + 0.1 * errors.mean()), set()),
    "list": (Collecting, set()),
}


@pytest.mark.parametrize("n_rows", [2, 7, 512])
@pytest.mark.parametrize("name", METRICS)
def test_a_trial_finds_the_merge_and_leaves_the_variables(name, n_rows):
    make, expected = METRICS[name]
    y_true, y_pred = torch.rand(2, n_rows, 1, generator=torch.Generator().manual_seed(n_rows))
    metric = make()
    for _ in range(2):
        metric.update_state(y_true.round(), y_pred)
    before = [variable.numpy().tolist() for variable in metric.variables]

    assert try_metric(metric, Call((y_true.round(), y_pred), {})).merges == expected
    assert [variable.numpy().tolist() for variable in metric.variables] == before


def test_a_maximum_is_found_on_rows_without_an_error():
    ones = torch.ones(8, 1)
    metric = ErrorMetric(keep_largest, "largest")
    assert try_metric(metric, Call((ones, ones), {})).merges == set()


def test_a_metric_that_is_given_a_count_for_each_class_adds_up():
    class Counts(keras.Metric):
        def __init__(self):
            super().__init__()
            self.counts = self.add_variable((3,), "zeros")

        def update_state(self, counts):
            self.counts.assign_add(counts)

        def result(self):
            return self.counts.value

    assert try_metric(Counts(), Call((torch.arange(3.0),), {})).merges == {Merge.SUM}
