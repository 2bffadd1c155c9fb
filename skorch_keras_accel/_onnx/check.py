"""What an estimator predicts for an example, and whether its exported graph agrees."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from sklearn.base import is_classifier

from .data import as_arrays, plain

#: How far an output may be off, as a share of the largest value in the example's.
TOLERANCE = 1e-4


def predictions(estimator: Any, X: Any) -> dict[str, np.ndarray]:
    """Return the values that the graph must give, by the names of its outputs."""
    if is_classifier(estimator):
        found = {"label": estimator.predict(X), "probabilities": estimator.predict_proba(X)}
    else:
        found = estimator.predict(X) if hasattr(estimator, "predict") else estimator.transform(X)
    if isinstance(found, list):
        found = {f"variable_{i}": each for i, each in enumerate(found)}
    found = found if isinstance(found, dict) else {"variable": found}
    return {name: plain(found[name]) for name in _in_order(found)}


def _in_order(found: dict[str, Any]) -> list[str]:
    return list(found) if "variable_0" in found else sorted(found)


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised anyway.
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def check(model: onnx.ModelProto, estimator: Any, examples: list[Any]) -> None:
    """Raise unless onnxruntime gives the estimator's results for each example."""
    dtypes = {name: each.dtype for name, each in as_arrays(examples[0]).items()}
    try:
        running = session(model)
        feeds = ({k: v.astype(dtypes[k]) for k, v in as_arrays(X).items()} for X in examples)
        results = [running.run(None, each) for each in feeds]
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run the exported graph: {error}") from error
    scales: dict[str, float] = {}
    for X, result in zip(examples, results, strict=True):
        expected = predictions(estimator, X)
        for (name, wanted), found in zip(expected.items(), result, strict=True):
            if found.shape != wanted.shape:
                is_same = False
            elif name == "label" and is_classifier(estimator):
                is_same = _are_labels_right(found, wanted, expected["probabilities"])
            else:
                scale = scales.setdefault(name, float(np.nan_to_num(abs(wanted)).max()))
                is_same = np.allclose(found, wanted, 0, TOLERANCE * scale, equal_nan=True)
            if not is_same:
                raise ValueError(
                    f"The exported graph's output {name!r} differs from the estimator's, for "
                    f"{len(wanted)} rows of X. Likely causes: Python that depends on the data, "
                    "randomness, an overridden predict, or a step that skl2onnx converts inexactly."
                )


def _are_labels_right(found: np.ndarray, wanted: np.ndarray, probabilities: np.ndarray) -> bool:
    """Compare labels, except where rounding may decide a tie."""
    if probabilities.shape == wanted.shape:
        is_tie = abs(probabilities - 0.5) < TOLERANCE
    else:
        best_two = np.sort(probabilities)[..., -2:]
        is_tie = best_two[..., 1] - best_two[..., 0] < 2 * TOLERANCE
    return bool(((found == wanted) | is_tie).all())
