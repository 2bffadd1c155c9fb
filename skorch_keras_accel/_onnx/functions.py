"""`FunctionTransformer`, and the functions that it may hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from .arithmetic import Numbers
from .data import Flow

#: Each function is known by its identity, since its name says nothing sure about its code.
FUNCTIONS: dict[Any, Callable[[Numbers], Numbers]] = {
    None: lambda x: x,
    np.abs: lambda x: x.apply("Abs"),
    np.exp: lambda x: x.apply("Exp"),
    np.expm1: lambda x: x.apply("Exp") - 1,
    np.log: lambda x: x.apply("Log"),
    np.log1p: lambda x: (x + 1).apply("Log"),
    np.log2: lambda x: x.apply("Log") / np.log(2),
    np.log10: lambda x: x.apply("Log") / np.log(10),
    np.sqrt: lambda x: x.apply("Sqrt"),
    np.square: lambda x: x * x,
    np.tanh: lambda x: x.apply("Tanh"),
    special.expit: lambda x: x.apply("Sigmoid"),
}
#: The functions whose results are the same to the last digit in every library.
EXACT = (None, np.abs, np.sqrt, np.square)


def function_transformer(transformer: Any, flow: Flow) -> Numbers:
    x = flow.numbers()
    if transformer.validate:
        x.require_finite("FunctionTransformer", allow_nan=False)
    return FUNCTIONS[transformer.func](x)


def inverse_function_transformer(transformer: Any, x: Numbers) -> Numbers:
    return FUNCTIONS[transformer.inverse_func](x)
