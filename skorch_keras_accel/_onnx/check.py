"""What an estimator predicts for some rows, and whether its exported graph agrees."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime
from sklearn.base import is_classifier

from .data import as_arrays, count_rows, plain, rows_of
from .variants import nudged, variants

Outputs = dict[str, np.ndarray]

#: How far an output may be off, as a share of the largest value in its row or in the example's.
TOLERANCE = 1e-4
#: How many rows the graph gets at once, and how many are varied.
BATCH_SIZE = 64
#: If the estimator refuses a batch of new rows, this many of them are tried alone.
N_SINGLE_ROWS = 8
N_NUDGES = 16


def predictions(estimator: Any, X: Any) -> Outputs:
    """Return the values that the graph must give, by the names of its outputs."""

    def call(method: str) -> Any:
        return getattr(estimator, method)(copy.deepcopy(X))  # A step may have copy=False.

    if is_classifier(estimator):
        found = {"label": call("predict"), "probabilities": call("predict_proba")}
    else:
        found = call("predict" if hasattr(estimator, "predict") else "transform")
    if isinstance(found, list):
        return {f"variable_{i}": plain(output) for i, output in enumerate(found)}
    if isinstance(found, dict):
        return {name: plain(found[name]) for name in sorted(found)}
    return {"variable": plain(found)}


class Comparison:
    """Compares a graph in onnxruntime with its estimator, on an example and on variants of it."""

    def __init__(
        self, model: onnx.ModelProto, estimator: Any, example: Any, expected: Outputs
    ) -> None:
        self.estimator = estimator
        self.example = example
        self.rng = np.random.default_rng(0)
        self.dtypes = {name: array.dtype for name, array in as_arrays(example).items()}
        self.expected = expected

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised anyway.
        with _in_onnxruntime():
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )

    def check(self) -> None:
        """Raise unless the graph gives the estimator's results."""
        positions = np.arange(count_rows(self.example))
        for batch in np.split(positions, positions[BATCH_SIZE::BATCH_SIZE]):
            expected = {name: values[batch] for name, values in self.expected.items()}
            self._compare(rows_of(self.example, batch), expected, "rows of X")
        first = rows_of(self.example, positions[:1])
        self._compare(first, predictions(self.estimator, first), "the first row of X alone")

        source = rows_of(self.example, np.resize(self.rng.permutation(positions), BATCH_SIZE))
        for how, variant in variants(source, self.rng):
            for rows, expected in self._accepted_parts(variant):
                self._compare(rows, expected, f"rows of X that were {how}")

    def _accepted_parts(self, rows: Any) -> Iterator[tuple[Any, Outputs]]:
        """Yield the made-up rows for which the estimator has results, with those results."""
        expected = self._try_to_predict(rows)
        if expected is not None:
            yield rows, expected
            return
        for position in range(N_SINGLE_ROWS):
            row = rows_of(rows, np.array([position]))
            expected = self._try_to_predict(row)
            if expected is not None:
                yield row, expected

    def _try_to_predict(self, rows: Any) -> Outputs | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = predictions(self.estimator, rows)
        except Exception:  # A model may refuse rows in any way, such as by an IndexError.
            return None
        for name, values in outputs.items():
            has_overflowed = _is_finite(self.expected[name]) and not _is_finite(values)
            if has_overflowed:
                return None
        return outputs

    def _compare(self, rows: Any, expected: Outputs, description: str) -> None:
        with _in_onnxruntime():
            feeds = {name: part.astype(self.dtypes[name]) for name, part in as_arrays(rows).items()}
            found = dict(zip(expected, self.session.run(None, feeds), strict=True))

        # A label is judged last, since it follows from the probabilities.
        for name in sorted(expected, key=self._is_label):
            if found[name].shape != expected[name].shape:
                is_right = False
            elif self._is_label(name):
                is_right = _are_labels_right(found, expected)
            else:
                is_right = self._are_values_right(name, found[name], expected[name], rows)
            if not is_right:
                raise ValueError(
                    f"The exported graph's output {name!r} differs from the estimator's, for "
                    f"{description}. Likely causes: Python in the model that depends on the data, "
                    "randomness, rows that affect each other, a threshold that rounding decides, "
                    "or neighbours that are equally near."
                )

    def _is_label(self, name: str) -> bool:
        return name == "label" and is_classifier(self.estimator)

    def _are_values_right(self, name: str, found: np.ndarray, wanted: np.ndarray, X: Any) -> bool:
        if wanted.dtype == object:
            return bool((found == wanted).all())
        within_rows = tuple(range(1, wanted.ndim))
        largest_in_row = _sizes(wanted).max(axis=within_rows, keepdims=True)
        allowed = TOLERANCE * np.maximum(largest_in_row, _sizes(self.expected[name]).max())
        errors = _distances(found, wanted)
        if (errors <= allowed).all():
            return True

        # At the edge of a bin, or where large numbers cancel, rounding decides the estimator's
        # own result. The graph may be off by as much as that.
        spread = np.zeros(wanted.shape)
        for attempt in range(N_NUDGES):
            # Whole floats may be measurements, or ids that the estimator refuses once nudged.
            nearby = self._try_to_predict(nudged(X, self.rng, whole_floats_too=attempt % 2 == 1))
            if nearby is not None:
                spread = np.maximum(spread, _distances(nearby[name], wanted))
        return bool((errors <= allowed + 2 * spread.max(axis=within_rows, keepdims=True)).all())


def _is_finite(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def _sizes(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(abs(values.astype(float)), posinf=0)


def _distances(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the absolute differences. A NaN is equal to a NaN, and far from any number."""
    found, wanted = found.astype(float), wanted.astype(float)
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        return np.where(is_same, 0, np.nan_to_num(abs(found - wanted), nan=np.inf))


def _are_labels_right(found: Outputs, expected: Outputs) -> bool:
    """Compare labels, except where the accepted error of the probabilities may decide a tie."""
    probabilities = expected["probabilities"]
    margin = TOLERANCE + _distances(found["probabilities"], probabilities).max(axis=-1)
    if probabilities.shape == expected["label"].shape:
        is_tie = abs(probabilities - 0.5) < margin[..., None]
        is_tie |= _is_tie(probabilities, margin)[..., None]
    else:
        is_tie = _is_tie(probabilities, margin)
    return bool(((found["label"] == expected["label"]) | is_tie).all())


def _is_tie(probabilities: np.ndarray, margin: np.ndarray) -> np.ndarray:
    best_two = np.sort(probabilities)[..., -2:]
    return best_two[..., -1] - best_two[..., 0] < 2 * margin


@contextmanager
def _in_onnxruntime() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run the exported graph: {error}") from error
