"""Steps that change the scale or the distribution of numbers, and their inverses.

The converters round where scikit-learn rounds float32. A later step may have a threshold right at a
value that it saw in training, and would otherwise put that value on the other side.
"""

from typing import Any

import numpy as np
from scipy import sparse, special

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, interp
from .data import Flow

#: An exponent of Box-Cox that is smaller than this gives the logarithm, up to rounding.
TINY_EXPONENT = 1e-9
#: `QuantileTransformer` keeps probabilities this far from 0 and 1 for a normal output.
QUANTILE_MARGIN = 1e-7


def standard_scaler(scaler: Any, flow: Flow) -> Numbers:
    return _standardize(scaler, flow.checked_numbers(scaler), flow.float_dtype)


def _standardize(scaler: Any, x: Numbers, dtype: np.dtype) -> Numbers:
    if scaler.with_mean:
        x = (x - scaler.mean_.astype(dtype)).rounded_to(dtype)
    if scaler.with_std:
        x = x / scaler.scale_.astype(dtype)
    return x


def inverse_standard_scaler(scaler: Any, x: Numbers) -> Numbers:
    if scaler.with_std:
        x = x * scaler.scale_
    if scaler.with_mean:
        x = x + scaler.mean_
    return x


def robust_scaler(scaler: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(scaler)
    if scaler.with_centering:
        x = (x - scaler.center_).rounded_to(flow.float_dtype)
    if scaler.with_scaling:
        x = x / scaler.scale_
    return x


def inverse_robust_scaler(scaler: Any, x: Numbers) -> Numbers:
    if scaler.with_scaling:
        x = x * scaler.scale_
    if scaler.with_centering:
        x = x + scaler.center_
    return x


def min_max_scaler(scaler: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(scaler) * scaler.scale_
    x = x.rounded_to(flow.float_dtype) + scaler.min_
    return x.clip(*scaler.feature_range) if scaler.clip else x


def inverse_min_max_scaler(scaler: Any, x: Numbers) -> Numbers:
    return (x - scaler.min_) / scaler.scale_


def max_abs_scaler(scaler: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(scaler) / scaler.scale_
    return x.clip(-1, 1) if scaler.clip else x


def inverse_max_abs_scaler(scaler: Any, x: Numbers) -> Numbers:
    return x * scaler.scale_


def normalizer(step: Any, flow: Flow) -> Numbers:
    # scikit-learn leaves a dense row alone if its norm is nearly zero.
    is_dense = not sparse.issparse(flow.example)
    nearly_zero = 10 * float(np.finfo(flow.float_dtype).eps) if is_dense else 0.0
    return normalize_rows(flow.checked_numbers(step), step.norm, nearly_zero=nearly_zero)


def normalize_rows(x: Numbers, norm: str, *, nearly_zero: float = 0.0) -> Numbers:
    """Divide each row by its norm, if that is above `nearly_zero`."""
    if norm == "l2":
        norms = (x * x).sum().apply("Sqrt")
    elif norm == "l1":
        norms = x.apply("Abs").sum()
    else:
        norms = x.apply("Abs").reduce("ReduceMax")
    return x / norms.replace(where=norms <= nearly_zero, by=1)


def power_transformer(transformer: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(transformer)
    exponents = transformer.lambdas_.astype(float)
    if transformer.method == "box-cox":
        flow.graph.fail_if_any(x <= 0, "Box-Cox got a number that is not positive")
        x = _box_cox(x, exponents)
    else:
        x = _yeo_johnson(x, exponents)

    if not transformer.standardize:
        return x
    dtype = flow.float_dtype
    return _standardize(sklearn_compat.scaler_of(transformer), x.rounded_to(dtype), dtype)


def _box_cox(x: Numbers, exponents: np.ndarray) -> Numbers:
    is_log = abs(exponents) < TINY_EXPONENT
    powers = (x.apply("Pow", exponents) - 1) / np.where(is_log, 1, exponents)
    return powers.replace(where=x.graph.constant(is_log), by=x.apply("Log"))


def _yeo_johnson(x: Numbers, exponents: np.ndarray) -> Numbers:
    if_positive = _box_cox(x + 1, exponents)
    if_negative = -_box_cox(-x + 1, 2 - exponents)
    return if_positive.replace(where=x < 0, by=if_negative)


def inverse_power_transformer(transformer: Any, x: Numbers) -> Numbers:
    if transformer.standardize:
        x = inverse_standard_scaler(sklearn_compat.scaler_of(transformer), x)
    exponents = transformer.lambdas_.astype(float)
    if transformer.method == "box-cox":
        return _inverse_box_cox(x, exponents)
    return _inverse_yeo_johnson(x, exponents)


def _inverse_box_cox(x: Numbers, exponents: np.ndarray) -> Numbers:
    is_log = abs(exponents) < TINY_EXPONENT
    logarithms = (x * exponents + 1).apply("Log") / np.where(is_log, 1, exponents)
    return logarithms.replace(where=x.graph.constant(is_log), by=x).apply("Exp")


def _inverse_yeo_johnson(x: Numbers, exponents: np.ndarray) -> Numbers:
    if_positive = _inverse_box_cox(x, exponents) - 1
    if_negative = -_inverse_box_cox(-x, 2 - exponents) + 1
    return if_positive.replace(where=x < 0, by=if_negative)


def quantile_transformer(transformer: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(transformer)
    quantiles = transformer.quantiles_.T.astype(float)
    levels = transformer.references_

    # Interpolating upwards and downwards gives a value that several quantiles share the middle of
    # their levels.
    upwards = interp(x, knots=quantiles, values=levels)
    downwards = -interp(-x, knots=-quantiles[:, ::-1], values=-levels[::-1])
    uniform = (upwards + downwards) * 0.5

    lowest = quantiles[:, 0]
    highest = quantiles[:, -1]
    if transformer.output_distribution == "uniform":
        uniform = uniform.replace(where=x >= highest, by=1)
        return uniform.replace(where=x <= lowest, by=0)

    dtype = flow.float_dtype
    margin = dtype.type(QUANTILE_MARGIN)
    uniform = uniform.replace(where=(x + margin).rounded_to(dtype) > highest, by=1)
    uniform = uniform.replace(where=(x - margin).rounded_to(dtype) < lowest, by=0)
    return _normal_quantile(uniform.rounded_to(dtype))


def _normal_quantile(probabilities: Numbers) -> Numbers:
    """Compute `scipy.stats.norm.ppf`, which ONNX lacks.

    As a function of the logit it is so smooth that a table is right to 1e-6.
    """
    graph = probabilities.graph
    widest = special.logit(1 - QUANTILE_MARGIN)
    knots = np.linspace(-widest, widest, 4095)
    values = special.ndtri(special.expit(knots))

    # All columns use the same table, so they are looked up as one long column.
    logits = (probabilities / (-probabilities + 1)).apply("Log")
    column = Numbers(graph, graph.add("Reshape", logits.name, graph.constant([-1, 1])))
    scores = interp(column, knots=knots[None], values=values)
    return Numbers(graph, graph.add("Reshape", scores.name, graph.add("Shape", logits.name)))
