"""Steps that change the scale or the distribution of numbers.

They round where scikit-learn rounds float32. A later step may have a threshold right at a value
that it saw in training, and would otherwise put that value on the other side.
"""

from typing import Any

import numpy as np
from scipy import sparse, special

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, interpolated
from .data import Flow

#: An exponent of Box-Cox that is smaller than this gives the logarithm, up to rounding.
TINY_EXPONENT = 1e-9
#: `QuantileTransformer` keeps probabilities this far from 0 and 1 for a normal output.
QUANTILE_MARGIN = 1e-7


def standard(scaler: Any, flow: Flow) -> Numbers:
    return _standardized(scaler, flow.checked_numbers(scaler), flow.float_dtype)


def _standardized(scaler: Any, x: Numbers, dtype: np.dtype) -> Numbers:
    if scaler.with_mean:
        x = (x - scaler.mean_.astype(dtype)).rounded_to(dtype)
    return x / scaler.scale_.astype(dtype) if scaler.with_std else x


def robust(scaler: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(scaler)
    if scaler.with_centering:
        x = (x - scaler.center_).rounded_to(flow.float_dtype)
    return x / scaler.scale_ if scaler.with_scaling else x


def min_max(scaler: Any, flow: Flow) -> Numbers:
    x = (flow.checked_numbers(scaler) * scaler.scale_).rounded_to(flow.float_dtype) + scaler.min_
    return x.clipped(*scaler.feature_range) if scaler.clip else x


def max_abs(scaler: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(scaler) / scaler.scale_
    return x.clipped(-1, 1) if scaler.clip else x


def normalizer(step: Any, flow: Flow) -> Numbers:
    # scikit-learn leaves a dense row alone if its norm is nearly zero.
    is_dense = not sparse.issparse(flow.example)
    smallest = 10 * float(np.finfo(flow.float_dtype).eps) if is_dense else 0.0
    return unit_rows(flow.checked_numbers(step), step.norm, smallest)


def unit_rows(x: Numbers, norm: str, smallest: float = 0.0) -> Numbers:
    """Divide each row by its norm, if that is above `smallest`."""
    if norm == "l2":
        norms = (x * x).reduced("ReduceSum").apply("Sqrt")
    else:
        norms = x.apply("Abs").reduced("ReduceSum" if norm == "l1" else "ReduceMax")
    return x / norms.replaced(norms <= smallest, 1)


def power(transformer: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(transformer)
    exponents = transformer.lambdas_.astype(float)
    if transformer.method == "box-cox":
        flow.graph.fail_if_any(x <= 0, "Box-Cox got a number that is not positive")
        x = _box_cox(x, exponents)
    else:
        x = _box_cox(x + 1, exponents).replaced(x < 0, -_box_cox(-x + 1, 2 - exponents))
    if not transformer.standardize:
        return x
    dtype = flow.float_dtype
    return _standardized(sklearn_compat.scaler_of(transformer), x.rounded_to(dtype), dtype)


def _box_cox(x: Numbers, exponents: np.ndarray) -> Numbers:
    is_log = abs(exponents) < TINY_EXPONENT
    powers = (x.apply("Pow", exponents) - 1) / np.where(is_log, 1, exponents)
    return powers.replaced(x.graph.constant(is_log), x.apply("Log"))


def quantiles(transformer: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(transformer)
    knots = transformer.quantiles_.T.astype(float)
    levels = transformer.references_
    # A value that several quantiles share gets the middle of their levels.
    from_below = interpolated(x, knots, levels)
    from_above = -interpolated(-x, -knots[:, ::-1], -levels[::-1])
    uniform = (from_below + from_above) * 0.5

    lowest, highest = knots[:, 0], knots[:, -1]
    if transformer.output_distribution == "uniform":
        return uniform.replaced(x >= highest, 1).replaced(x <= lowest, 0)
    dtype = flow.float_dtype
    margin = dtype.type(QUANTILE_MARGIN)
    uniform = uniform.replaced((x + margin).rounded_to(dtype) > highest, 1)
    uniform = uniform.replaced((x - margin).rounded_to(dtype) < lowest, 0)
    return _normal_quantile(uniform.rounded_to(dtype))


def _normal_quantile(probabilities: Numbers) -> Numbers:
    """ONNX lacks this function. Over the logit it is so smooth that a table is right to 1e-6."""
    graph = probabilities.graph
    widest = special.logit(1 - QUANTILE_MARGIN)
    knots = np.linspace(-widest, widest, 4095)
    logits = (probabilities / (-probabilities + 1)).apply("Log")
    column = Numbers(graph, graph.add("Reshape", logits.name, graph.constant([-1, 1])))
    scores = interpolated(column, knots[None], special.ndtri(special.expit(knots)))
    return Numbers(graph, graph.add("Reshape", scores.name, graph.add("Shape", logits.name)))


def undo_standard(scaler: Any, x: Numbers) -> Numbers:
    x = x * scaler.scale_ if scaler.with_std else x
    return x + scaler.mean_ if scaler.with_mean else x


def undo_robust(scaler: Any, x: Numbers) -> Numbers:
    x = x * scaler.scale_ if scaler.with_scaling else x
    return x + scaler.center_ if scaler.with_centering else x


def undo_min_max(scaler: Any, x: Numbers) -> Numbers:
    return (x - scaler.min_) / scaler.scale_


def undo_max_abs(scaler: Any, x: Numbers) -> Numbers:
    return x * scaler.scale_


def undo_power(transformer: Any, x: Numbers) -> Numbers:
    if transformer.standardize:
        x = undo_standard(sklearn_compat.scaler_of(transformer), x)
    exponents = transformer.lambdas_.astype(float)
    if transformer.method == "box-cox":
        return _undo_box_cox(x, exponents)
    return (_undo_box_cox(x, exponents) - 1).replaced(x < 0, -_undo_box_cox(-x, 2 - exponents) + 1)


def _undo_box_cox(x: Numbers, exponents: np.ndarray) -> Numbers:
    is_log = abs(exponents) < TINY_EXPONENT
    logarithms = (x * exponents + 1).apply("Log") / np.where(is_log, 1, exponents)
    return logarithms.replaced(x.graph.constant(is_log), x).apply("Exp")
