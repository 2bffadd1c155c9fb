"""Running an exported graph as a user would, and comparing it with its estimator."""

import warnings

from skorch_keras_accel import to_onnx

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # The idle threads of a pool would spin.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def feeds_of(X):
    """Give an array, or each column of a frame, as the manual says."""
    if not isinstance(X, pd.DataFrame):
        return {"X": dense(X)}
    return {str(name): values_of(column)[:, None] for name, column in X.items()}


def values_of(column):
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    if pd.api.types.is_datetime64_dtype(column):
        return (column - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    return column.astype("string").fillna("").to_numpy(object)


def dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def assert_right_on(estimator, example, rows, tolerance=1e-6):
    """Export on an example, and compare the graph with the estimator itself on other rows."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of unknown categories.
        model = to_onnx(estimator, example)
        if is_classifier(estimator):
            name, expected = "probabilities", estimator.predict_proba(rows)
        elif hasattr(estimator, "predict"):
            name, expected = "variable", estimator.predict(rows)
        else:
            name, expected = "variable", dense(estimator.transform(rows.copy()))
    onnx.checker.check_model(model)

    found = run(model, feeds_of(rows))
    np.testing.assert_allclose(found[name], expected, rtol=tolerance, atol=tolerance, strict=True)
    if is_classifier(estimator):
        best_two = np.sort(expected)[:, -2:]
        is_clear = best_two[:, 1] - best_two[:, 0] > 2 * tolerance
        assert found["label"][is_clear].tolist() == estimator.predict(rows)[is_clear].tolist()
    return model
