"""Each of Keras's metrics against scikit-learn's, for each kind of head."""

import pickle

import keras
import numpy as np
import pytest
from helpers import classification, classifier, mlp, regression, regressor
from keras import metrics as km
from scipy import stats
from sklearn import metrics as sk
from sklearn.preprocessing import label_binarize

X, THREE = classification(60)
X = X + np.random.default_rng(0).normal(size=X.shape).astype("float32")
TARGETS = {
    "binary": np.array(["no", "no", "yes"])[THREE],
    "multiclass": THREE,
    "multilabel": X[:, :3] > 0.5,
}
HEADS = [
    *(
        ("binary", units, head)
        for units, head in [
            (1, "sigmoid"),
            (1, None),
            (2, "softmax"),
            (2, None),
            (2, "log_softmax"),
            (2, "sigmoid"),
        ]
    ),
    *(("multiclass", 3, head) for head in ("softmax", None, "log_softmax")),
    *(("multilabel", 3, head) for head in ("sigmoid", None)),
]
FINE = 20_000  # Thresholds, so that Keras's curves are those of scikit-learn.


def with_head(input_shape, units, head):
    return mlp(input_shape, units, head=head)


def best(values, constraints, least):
    return values[constraints >= least].max()


def thresholded(t, p, w):
    """Return the binary metrics, with their values for some true and predicted columns."""
    t, p, w = t.ravel(), p.ravel(), np.repeat(w, t[0].size)
    tn, fp, fn, tp = sk.confusion_matrix(t, p > 0.5, sample_weight=w).ravel()
    precision, recall, _ = sk.precision_recall_curve(t, p, sample_weight=w)
    false, true, _ = sk.roc_curve(t, p, sample_weight=w, drop_intermediate=False)
    return [
        (km.Recall(), sk.recall_score(t, p > 0.5, sample_weight=w)),
        (km.Recall(thresholds=0.3), sk.recall_score(t, p > 0.3, sample_weight=w)),
        (km.Precision(), sk.precision_score(t, p > 0.5, sample_weight=w, zero_division=0)),
        (km.AUC(FINE), sk.roc_auc_score(t, p, sample_weight=w)),
        (km.AUC(FINE, from_logits=True), sk.roc_auc_score(t, p, sample_weight=w)),
        *zip([km.TrueNegatives(), km.FalsePositives()], [tn, fp], strict=True),
        *zip([km.FalseNegatives(), km.TruePositives()], [fn, tp], strict=True),
        (km.PrecisionAtRecall(0.71, FINE), best(precision, recall, 0.71)),
        (km.RecallAtPrecision(0.61, FINE), best(recall, precision, 0.61)),
        (km.SensitivityAtSpecificity(0.71, FINE), best(true, 1 - false, 0.71)),
        (km.SpecificityAtSensitivity(0.71, FINE), best(1 - false, true, 0.71)),
        (km.BinaryCrossentropy(), sk.log_loss(t, p, sample_weight=w)),
        (km.BinaryCrossentropy(from_logits=True), sk.log_loss(t, p, sample_weight=w)),
        (km.MeanSquaredError(), sk.mean_squared_error(t, p, sample_weight=w)),
        (km.RootMeanSquaredError(), sk.root_mean_squared_error(t, p, sample_weight=w)),
        (km.MeanSquaredLogarithmicError(), sk.mean_squared_log_error(t, p, sample_weight=w)),
        ("mae", sk.mean_absolute_error(t, p, sample_weight=w)),
    ]


def expectations(task, t, p, w):
    """Return metrics with their values, for labels as a 0/1 matrix and their probabilities."""
    by_weight = {"sample_weight": w}
    chosen = p > 0.5 if task == "multilabel" else p == p.max(1, keepdims=True)
    accuracy = sk.accuracy_score(t, chosen, **by_weight)
    found = thresholded(t[:, 1:], p[:, 1:], w) if task == "binary" else thresholded(t, p, w)
    found += [
        ("accuracy", accuracy),
        (km.Accuracy(), accuracy),
        *(
            (km.F1Score(a), sk.f1_score(t, chosen, average=a, **by_weight))
            for a in ("macro", "micro", "weighted")
        ),
        (
            km.FBetaScore("macro", 2.0),
            sk.fbeta_score(t, chosen, beta=2, average="macro", **by_weight),
        ),
        (km.Recall(class_id=1), sk.recall_score(t[:, 1], p[:, 1] > 0.5, **by_weight)),
        (km.AUC(FINE, multi_label=True), sk.roc_auc_score(t, p, **by_weight)),
        (km.R2Score(), sk.r2_score(t, p, **by_weight)),
        (
            km.CosineSimilarity(),
            np.average(1 - sk.pairwise.paired_cosine_distances(t, p) - 0.5 * ~t.any(1), weights=w),
        ),
    ]
    if task != "multiclass":
        hits = (t == chosen)[:, task == "binary" :].mean(1)
        found.append((km.BinaryAccuracy(), np.average(hits, weights=w)))
    if task == "binary":
        found.append((km.BinaryIoU([1]), sk.jaccard_score(t[:, 1], chosen[:, 1])))
    if task == "multilabel":
        return found
    loss, n = sk.log_loss(t, p / p.sum(1, keepdims=True), **by_weight), t.shape[1]
    top_two = sk.top_k_accuracy_score(t.argmax(1), p, **by_weight) if n > 2 else 1
    overlap = sk.jaccard_score(t, chosen, average=None)
    return [
        *found,
        (km.CategoricalAccuracy(), accuracy),
        ("sparse_categorical_accuracy", accuracy),
        *(
            (cls(2), top_two)
            for cls in (km.TopKCategoricalAccuracy, km.SparseTopKCategoricalAccuracy)
        ),
        *(
            (cls(from_logits=b), loss)
            for cls in (km.CategoricalCrossentropy, km.SparseCategoricalCrossentropy)
            for b in (False, True)
        ),
        (km.KLDivergence(), loss),
        (keras.losses.categorical_crossentropy, loss),
        (km.MeanIoU(n), overlap.mean()),
        (km.OneHotMeanIoU(n), overlap.mean()),
        (km.MeanIoU(n, sparse_y_pred=False), overlap.mean()),
        *((cls(n, [1]), overlap[1]) for cls in (km.IoU, km.OneHotIoU)),
    ]


@pytest.mark.parametrize(("task", "units", "head"), HEADS)
def test_metrics_equal_scikit_learns(task, units, head):
    y = TARGETS[task]
    is_weighted = head is None
    w = (np.arange(60) % 3 + 1) / 2 if is_weighted else np.ones(60)
    net = classifier(with_head, module__units=units, module__head=head, lr=0.05, batch_size=20).fit(
        X, y
    )
    p = net.predict_proba(X).astype(float)
    t = y if task == "multilabel" else label_binarize(y, classes=[*net.classes_, -1])[:, :-1] > 0
    pairs = expectations(task, t, p, w)
    for index, (metric, _) in enumerate(pairs):
        if isinstance(metric, keras.Metric):
            metric.name = f"{metric.name}_at_{index}"
    # Keras's IoU counts in integers, and so takes no fractional weights.
    plain = [metric for metric, _ in pairs if isinstance(metric, km.IoU) or not is_weighted]
    weighted = [metric for metric, _ in pairs if metric not in plain]
    net.module_.compile("sgd", net.criterion_, metrics=plain, weighted_metrics=weighted)
    net = classifier(net.module_, lr=0.0, max_epochs=1, batch_size=20)
    net.fit(X, y, X_val=X, y_val=y, sample_weight_val=w)
    for metric, expected in pairs:
        name = getattr(metric, "name", getattr(metric, "__name__", metric))
        assert net.history[-1, f"valid_{name}"] == pytest.approx(expected, abs=2e-3), name


@pytest.mark.parametrize("units", [1, 2])
def test_binary_metrics_are_traced_and_survive_a_pickle(units):
    y = TARGETS["binary"]
    metrics = [km.Recall(name="recall"), km.F1Score(name="f1")]
    net = classifier(with_head, module__units=units, module__head=None, metrics=metrics, lr=0.05)
    net = pickle.loads(pickle.dumps(net.fit(X, y))).partial_fit(X, y, X_val=X, y_val=y)
    assert net.engine_ == "traced"
    row, predicted = net.history[-1], net.predict(X)
    assert row["valid_recall"] == pytest.approx(sk.recall_score(y, predicted, pos_label="yes"))
    assert row["valid_f1"][-1] == pytest.approx(sk.f1_score(y, predicted, pos_label="yes"))


def test_the_positive_class_of_an_imported_model_is_the_second_of_classes():
    y, model = TARGETS["binary"], mlp((6,), 2)
    net = type(classifier()).from_keras(
        model, classes=["yes", "no"], metrics=[km.Recall(name="r")], verbose=0
    )
    net.partial_fit(X, y, X_val=X, y_val=y)
    assert net.history[-1, "valid_r"] == pytest.approx(
        sk.recall_score(y, net.predict(X), pos_label="yes")
    )


class OwnMetrics(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight)


class RenamedRecall(km.Recall):
    pass


def mean_output(y_true, y_pred):
    return y_pred[:, 0]


def test_a_users_own_metric_gets_the_output_and_does_not_disturb_the_others():
    y = TARGETS["binary"]
    net = classifier(metrics=[mean_output, RenamedRecall(name="r")], lr=0.05)
    net.set_params(module=lambda: OwnMetrics([keras.Input((6,)), keras.layers.Dense(2)]))
    row = net.fit(X, y, X_val=X, y_val=y).history[-1]
    assert row["valid_mean_output"] == pytest.approx(net.forward(X)[:, 0].mean().item(), abs=1e-5)
    assert row["valid_r"] == pytest.approx(sk.recall_score(y, net.predict(X), pos_label="yes"))


@pytest.mark.parametrize(
    ("task", "units", "metric"),
    [
        ("multiclass", 3, "binary_accuracy"),
        ("multiclass", 3, km.BinaryIoU()),
        ("multiclass", 3, km.MeanIoU(2)),
        ("multiclass", 3, "mape"),
        ("multiclass", 3, km.Mean()),
        ("multiclass", 3, km.SparseTopKCategoricalAccuracy(from_sorted_ids=True)),
        ("binary", 1, "categorical_hinge"),
        ("multilabel", 3, km.CategoricalAccuracy()),
        ("multilabel", 3, "sparse_categorical_crossentropy"),
        ("multilabel", 3, km.OneHotMeanIoU(3)),
    ],
)
def test_a_metric_without_meaning_for_the_task_is_refused(task, units, metric):
    net = classifier(with_head, module__units=units, module__head=None, metrics=[metric])
    with pytest.raises(ValueError, match=r"The metric \w+ has no meaning for"):
        net.fit(X, TARGETS[task])


def test_a_regressor_has_scikit_learns_metrics_and_none_that_count_classes():
    X, y = regression()
    Y = np.c_[y, X[:, :2]]
    metrics = ["mse", "mape", km.R2Score(name="r2"), km.PearsonCorrelation(name="r")]
    net = regressor(metrics=metrics).fit(X, Y, X_val=X, y_val=Y)
    p, row = net.predict(X), net.history[-1]
    expected = [
        sk.mean_squared_error(Y, p),
        100 * sk.mean_absolute_percentage_error(Y, p),
        sk.r2_score(Y, p),
    ]
    expected.append(np.mean([stats.pearsonr(*rows).statistic for rows in zip(Y, p, strict=True)]))
    assert [row[f"valid_{k}"] for k in ("mse", "mape", "r2", "r")] == pytest.approx(
        expected, abs=1e-3, rel=1e-4
    )
    for metric in ("accuracy", km.AUC(), km.PearsonCorrelation()):
        with pytest.raises(ValueError, match="The metric"):
            regressor(metrics=[metric]).fit(X, y)
    net = regressor(metrics=["accuracy"]).fit(X, y > 0, X_val=X, y_val=y > 0)
    assert net.history[-1, "valid_accuracy"] == sk.accuracy_score(y > 0, net.predict(X) > 0.5)
