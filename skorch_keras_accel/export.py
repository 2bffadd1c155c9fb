"""`to_onnx`: a fitted net or pipeline as a graph that runs without Python."""

import copy
from typing import TYPE_CHECKING

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
from sklearn.base import BaseEstimator

from ._utils.seeding import seeded
from ._utils.types import Data

if TYPE_CHECKING:
    import onnx

#: A longer example is cut to this many rows.
MOST_ROWS = 1024


def to_onnx(estimator: BaseEstimator, X: Data) -> "onnx.ModelProto":
    """Export a fitted net, or a pipeline with nets in it, and check the result.

    It needs the extra `onnx`.

    Parameters
    ----------
    estimator : estimator
        A net, a pipeline, a vote, a `TransformedTargetRegressor` or a refitted search. It is not
        changed.
    X : array-like, dict of arrays or data frame
        Some rows, of which the first 1,024 are used. The graph takes their dtypes, and any number
        of rows. Its input is "X" for an array; else there is one for each key or column.

    Returns
    -------
    onnx.ModelProto
        A classifier's outputs are "label" and "probabilities"; a hard vote has only "label". Other
        estimators have "variable", or one output for each of the model's.

    Raises
    ------
    ValueError
        If a step, one of its options or an overridden method cannot be exported; or if onnxruntime
        does not give the estimator's results for X, and for rows that are made from X.

    Notes
    -----
    The outputs of a `KerasNet` that has several are named by their keys, or "variable_0" and so on.

    A date is a float64 of seconds since 1970, in UTC if it had a time zone in `fit` and as on the
    clock otherwise. In a zone whose offset changes, the graph fails on dates outside 1850 to 2200.
    A duration is in seconds, and a time of day in seconds since midnight. A column that was empty
    in `fit` is still an input, and is ignored. An array that has text is one input of strings, in
    which numbers and seconds are spelled out. A raw table's categories are read in any letter case
    and with any space around them, for which the graph needs no system locale. If a categorical
    column of the example holds numbers, "7", "7.0" and "07" are the same category.

    The graph fails where `predict` raises: for a category that an encoder with
    `handle_unknown="error"` does not know, for NaN or infinity where a step or a Keras net takes
    none, and for probabilities that are NaN. It also fails for a row whose nearest neighbours are
    not unique, if their targets differ.

    Each member of a vote gets the whole frame, so nets on the raw table can vote with pipelines
    that encode it themselves. A `ColumnTransformer` can pass text on to a later step if
    `set_output` makes it return a data frame. The function of a `FunctionTransformer`, or the
    `inverse_func` of a target, must be `scipy.special.expit` or one of NumPy's `abs`, `exp`,
    `expm1`, `log`, `log1p`, `log2`, `log10`, `sqrt`, `square` and `tanh`.

    A subclass of a net may override `infer` and `evaluation_step`, which become part of the graph.
    It is refused if it overrides `predict`, `predict_proba`, `transform`, `forward`,
    `forward_iter`, `get_dataset` or `get_iterator`. So is a net with a `dataset`, an
    `iterator_valid` or an `iterator_valid__collate_fn` of your own.

    The check runs the graph on the rows of X, on one row alone, and on new rows that it makes by
    recombining, scaling and shifting those. It compares with a copy of the estimator on the CPU,
    and raises if an output is off by more than 1e-4 of its largest value. More is allowed only for
    a row whose prediction itself moves as much under rounding. Three rows of X, or 1% of them, may
    so cross a threshold, such as the edge of a bin. New rows that the estimator refuses are left
    out.
    """
    try:
        from ._onnx import check, data, graph, nets, steps
    except ModuleNotFoundError as error:
        raise ImportError(
            f"to_onnx needs {error.name}. Install skorch-keras-accel[onnx]."
        ) from None

    n_rows = data.count_rows(X)
    if not n_rows:
        raise ValueError("X has no rows. Pass some, as an example of the graph's input.")
    n_example_rows = np.clip(n_rows, nets.FEWEST_ROWS, MOST_ROWS)
    example = data.rows_of(X, np.arange(n_example_rows) % n_rows)

    with seeded(0):
        estimator = nets.copy_on_cpu(estimator)
        # An estimator that is not fitted, or a wrong X, fails here with its usual error.
        predict = estimator.predict if hasattr(estimator, "predict") else estimator.transform
        predict(copy.deepcopy(example))

        built = graph.Graph()
        inputs = {name: built.input(name, array) for name, array in data.as_arrays(example).items()}
        flow = data.Flow(built, example, inputs)
        tensors = steps.outputs(estimator, flow)

        expected = check.predictions(estimator, example)
        for (name, like), tensor in zip(expected.items(), tensors, strict=True):
            built.output(name, tensor, like)

        model = built.model()
        check.Comparison(model, estimator, example, expected).check()
    return model
