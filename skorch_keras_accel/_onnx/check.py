"""What an estimator predicts for some rows, and whether its exported graph agrees."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from sklearn.base import is_classifier

from . import tolerance
from .data import as_arrays, count_rows, plain, rows_of
from .variants import nudged, variants

#: Arrays by the names of the graph's outputs.
Outputs = dict[str, np.ndarray]

#: How many rows the graph gets at once, and how many each variant of the example has.
BATCH_SIZE = 64
#: If the estimator refuses a variant, this many of its rows are tried alone.
N_SINGLE_ROWS = 8
#: How often rows are nudged, to see how much rounding moves the estimator's result.
N_NUDGES = 16


@dataclass
class Verdict:
    """The result of comparing one output on some rows."""

    is_right: bool
    #: For each row, whether it only passes because rounding may take it across a threshold.
    has_crossed: np.ndarray | bool = False


def predictions(estimator: Any, X: Any) -> Outputs:
    """Return the values that the graph must give, by the names of its outputs."""

    def call(method: str) -> Any:
        return getattr(estimator, method)(copy.deepcopy(X))  # A step may have copy=False.

    if is_classifier(estimator):
        outputs = {"label": plain(call("predict"))}
        if hasattr(estimator, "predict_proba"):  # A hard vote has no probabilities.
            outputs["probabilities"] = plain(call("predict_proba"))
        return outputs

    result = call("predict" if hasattr(estimator, "predict") else "transform")
    if isinstance(result, list):
        return {f"variable_{position}": plain(output) for position, output in enumerate(result)}
    if isinstance(result, dict):
        return {name: plain(result[name]) for name in sorted(result)}
    return {"variable": plain(result)}


class Comparison:
    """Compares a graph in onnxruntime with its estimator, on an example and on variants of it.

    `expected` holds the estimator's `predictions` for the example.
    """

    def __init__(
        self, model: onnx.ModelProto, estimator: Any, example: Any, expected: Outputs
    ) -> None:
        self.estimator = estimator
        self.example = example
        self.example_outputs = expected
        self.input_dtypes = {name: array.dtype for name, array in as_arrays(example).items()}
        self.rng = np.random.default_rng(0)

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # It need not log errors, since it also raises them.
        with _in_onnxruntime():
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )

    def check(self) -> None:
        """Raise unless the graph gives the estimator's results."""
        positions = np.arange(count_rows(self.example))
        n_crossings = 0
        for start in range(0, len(positions), BATCH_SIZE):
            batch = positions[start : start + BATCH_SIZE]
            expected = {name: values[batch] for name, values in self.example_outputs.items()}
            n_crossings += self._compare(rows_of(self.example, batch), expected, "rows of X")

        if n_crossings > tolerance.allowed_crossings(len(positions)):
            raise ValueError(
                f"The exported graph differs from the estimator for {n_crossings} of "
                f"{len(positions)} rows of X, because rounding decides on which side of a "
                "threshold they fall. Apply the threshold, the bins or the encoder to values that "
                "no earlier step has computed, or move the threshold away from frequent values."
            )

        first_row = rows_of(self.example, positions[:1])
        self._compare(first_row, predictions(self.estimator, first_row), "the first row of X alone")

        # `resize` cuts a long example short, and repeats a short one.
        sample = rows_of(self.example, np.resize(self.rng.permutation(positions), BATCH_SIZE))
        for how, variant in variants(sample, self.rng):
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
        """Return the estimator's results for made-up rows, or None if it raises or overflows."""
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = predictions(self.estimator, rows)
        except Exception:  # A model may refuse rows in any way, such as by an IndexError.
            return None

        for name, values in outputs.items():
            if _is_finite(self.example_outputs[name]) and not _is_finite(values):
                return None
        return outputs

    def _compare(self, rows: Any, expected: Outputs, description: str) -> int:
        """Raise if an output is wrong. Return how many rows rounding took across a threshold."""
        actual = dict(zip(expected, self._run_graph(rows), strict=True))
        has_crossed = np.zeros(count_rows(rows), bool)

        # A label is judged last, since it follows from the probabilities.
        for name in sorted(expected, key=lambda name: name == "label"):
            verdict = self._judge(name, rows, actual=actual, expected=expected)
            if not verdict.is_right:
                raise ValueError(
                    f"The exported graph's output {name!r} differs from the estimator's, for "
                    f"{description}. Likely causes: Python in the model that depends on the data, "
                    "randomness, rows that affect each other, or a threshold that rounding decides."
                )
            has_crossed |= verdict.has_crossed
        return int(has_crossed.sum())

    def _run_graph(self, rows: Any) -> list[np.ndarray]:
        with _in_onnxruntime():
            inputs = as_arrays(rows)
            feeds = {name: array.astype(self.input_dtypes[name]) for name, array in inputs.items()}
            return self.session.run(None, feeds)

    def _judge(self, name: str, rows: Any, *, actual: Outputs, expected: Outputs) -> Verdict:
        """Apply the rules of `tolerance` to one of the graph's outputs."""
        if actual[name].shape != expected[name].shape:
            return Verdict(is_right=False)
        if name == "label" and is_classifier(self.estimator):
            if "probabilities" in expected:
                return Verdict(is_right=_are_labels_right(actual=actual, expected=expected))
            return self._judge_hard_vote(rows, actual=actual[name], expected=expected[name])
        if expected[name].dtype == object:
            return Verdict(is_right=bool((actual[name] == expected[name]).all()))

        errors = tolerance.distances(actual[name], expected[name])
        allowed = tolerance.allowed_by_scale(expected[name], on_example=self.example_outputs[name])
        if (errors <= allowed).all():
            return Verdict(is_right=True)

        when_nudged = [outputs[name] for outputs in self._predict_nudged(rows)]
        moves = tolerance.moves_by_rounding(expected[name], when_nudged=when_nudged)
        is_excused = errors <= allowed + tolerance.ACROSS_A_THRESHOLD * moves
        is_jump = errors > allowed + tolerance.IN_ANY_ROW * moves
        return Verdict(is_right=bool(is_excused.all()), has_crossed=tolerance.any_in_rows(is_jump))

    def _judge_hard_vote(self, rows: Any, *, actual: np.ndarray, expected: np.ndarray) -> Verdict:
        """Accept a label that is the estimator's, for its row or for one within rounding."""
        is_right = actual == expected
        has_crossed = ~is_right
        if has_crossed.any():
            for outputs in self._predict_nudged(rows):
                is_right |= actual == outputs["label"]
        return Verdict(is_right=bool(is_right.all()), has_crossed=has_crossed)

    def _predict_nudged(self, rows: Any) -> Iterator[Outputs]:
        """Yield the estimator's results for rows that differ from these as if by rounding."""
        for attempt in range(N_NUDGES):
            # Whole floats may be measurements, or ids that the estimator refuses once nudged. So
            # every second attempt leaves them alone.
            nearby_rows = nudged(rows, self.rng, whole_floats_too=attempt % 2 == 1)
            outputs = self._try_to_predict(nearby_rows)
            if outputs is not None:
                yield outputs


def _are_labels_right(*, actual: Outputs, expected: Outputs) -> bool:
    probabilities = expected["probabilities"]
    may_differ = tolerance.may_change_label(
        probabilities,
        errors=tolerance.distances(actual["probabilities"], probabilities),
        is_indicator=expected["label"].shape == probabilities.shape,
    )
    is_same = actual["label"] == expected["label"]
    return bool((is_same | may_differ).all())


def _is_finite(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


@contextmanager
def _in_onnxruntime() -> Iterator[None]:
    """Turn any error in the block into a `ValueError` that blames the graph."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"onnxruntime cannot run the exported graph: {error}") from error
