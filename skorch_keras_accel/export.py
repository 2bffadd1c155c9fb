"""`to_onnx`: a fitted net or pipeline as a graph that runs without Python."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import Dataset
from skorch.hf import AccelerateMixin as SkorchAccelerateMixin
from skorch.utils import to_tensor
from torch.utils.data import DataLoader

from ._data import Batch, map_arrays, text
from ._data.inputs import InputSpec
from ._targets import Labels
from ._utils.devices import CPU
from ._utils.overrides import overrides
from ._utils.seeding import seeded
from ._utils.types import Data
from .classifier import KerasClassifier
from .mixin import AccelerateMixin
from .net import KerasNet
from .regressor import KerasRegressor
from .transformer import KerasTransformer

if TYPE_CHECKING:
    import onnx

    from ._onnx.data import Flow

#: torch takes an axis of size 1 for a constant, so a shorter example is repeated.
FEWEST_ROWS = 3
#: A longer example is cut to this many rows.
MOST_ROWS = 1024

#: The graph holds a net's `evaluation_step`, `infer` and nonlinearity, but none of these methods.
UNTRACED_METHODS = (
    "predict",
    "predict_proba",
    "transform",
    "forward",
    "forward_iter",
    "get_dataset",
    "get_iterator",
)
#: The classes whose versions of those methods the graph stands in for.
STOCK_NETS = (
    KerasClassifier,
    KerasRegressor,
    KerasTransformer,
    AccelerateMixin,
    SkorchAccelerateMixin,
    NeuralNetClassifier,
    NeuralNetBinaryClassifier,
    NeuralNetRegressor,
)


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
    and with any space around them, for which the graph needs no system locale.

    The graph fails where `predict` raises: for a category that an encoder with
    `handle_unknown="error"` does not know, for NaN or infinity where a step or a Keras net takes
    none, and for probabilities that are NaN.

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
    a row whose prediction itself moves as much under rounding, such as at the edge of a bin. New
    rows that the estimator refuses are left out.
    """
    try:
        from ._onnx import check, data, graph, steps
    except ModuleNotFoundError as error:
        raise ImportError(
            f"to_onnx needs {error.name}. Install skorch-keras-accel[onnx]."
        ) from None

    n_rows = data.count_rows(X)
    if not n_rows:
        raise ValueError("X has no rows. Pass some, as an example of the graph's input.")
    n_example_rows = np.clip(n_rows, FEWEST_ROWS, MOST_ROWS)
    example = data.rows_of(X, np.arange(n_example_rows) % n_rows)

    with seeded(0):
        estimator = _copy_on_cpu(estimator)
        # An estimator that is not fitted, or a wrong X, fails here with its usual error.
        predict = estimator.predict if hasattr(estimator, "predict") else estimator.transform
        predict(copy.deepcopy(example))

        built = graph.Graph()
        inputs = {name: built.input(name, array) for name, array in data.as_arrays(example).items()}
        flow = data.Flow(built, example, inputs)
        tensors = steps.Converter(_add_net).outputs(estimator, flow)

        expected = check.predictions(estimator, example)
        for (name, like), tensor in zip(expected.items(), tensors, strict=True):
            built.output(name, tensor, like)

        model = built.model()
        check.Comparison(model, estimator, example, expected).check()
    return model


def _copy_on_cpu(estimator: BaseEstimator) -> BaseEstimator:
    """Return a copy in which each net runs eagerly on the CPU.

    The copy is both exported and compared with. A GPU may multiply in TF32, which moves a
    prediction by more than the check allows.
    """
    # The memo of `deepcopy` lists every copied object, and so finds nets at any depth.
    memo: dict[int, Any] = {}
    estimator = copy.deepcopy(estimator, memo)
    for copied in memo.values():
        if isinstance(copied, NeuralNet) and copied.initialized_:
            _move_to_cpu(copied)
    return estimator


def _move_to_cpu(net: NeuralNet) -> None:
    vars(net).update(accelerator=None, engine="eager")
    net.set_params(device="cpu")
    if not isinstance(net, AccelerateMixin):  # skorch's own nets do not move their modules.
        for module in _modules_of(net):
            module.to(CPU)


def _modules_of(net: NeuralNet) -> list[torch.nn.Module]:
    return [getattr(net, name + "_") for name in net._modules]


def _check_prediction_path(net: NeuralNet) -> None:
    """Raise if the net predicts through code that the graph would not contain."""
    for name in UNTRACED_METHODS:
        if overrides(net, name, *STOCK_NETS):
            raise ValueError(
                f"it overrides {name}, which the graph would not contain. Move that code into the "
                "model, `infer` or `predict_nonlinearity`."
            )

    replaced = _replaced_loading_parameter(net)
    if replaced is not None:
        raise ValueError(
            f"the graph would not contain the code of its {replaced}. Move that code into the "
            "model or into a step of a pipeline."
        )

    if getattr(net, "threshold", 0.5) != 0.5:  # skorch's binary classifier has one.
        raise ValueError("its threshold is not 0.5. Apply yours to the exported probabilities.")


def _replaced_loading_parameter(net: NeuralNet) -> str | None:
    """Return the name of a parameter through which the user's own code loads the data, if any."""
    if net.dataset is not Dataset:
        return "dataset"
    if net.iterator_valid is not DataLoader:
        return "iterator_valid"
    if "collate_fn" in net.get_params_for("iterator_valid"):
        return "iterator_valid__collate_fn"
    return None


def _add_net(net: NeuralNet, flow: "Flow") -> list[str]:
    """Add a net that is on the CPU to a graph, and return the names of the net's outputs."""
    from ._onnx import data, nets

    _check_prediction_path(net)
    rows = data.rows_of(flow.example, np.arange(FEWEST_ROWS))
    if isinstance(net, KerasNet):
        if text.is_text(rows):
            raise ValueError(
                "the graph would not contain its preprocessor. Pass tokens as X, such as "
                "net.module_.preprocessor(texts)."
            )
        net._ready_to_predict()
        spec = net._fitted_model.inputs
        labels = net._fitted_model.targets
        arrays = map_arrays(data.plain, net._check_X(rows))
        x = spec.to_tensors(arrays, CPU)
    else:
        # A torch net knows nothing of its inputs, and its labels are the numbers of its classes.
        spec = InputSpec()
        arrays = rows if isinstance(rows, dict) else data.plain(rows)
        x = map_arrays(lambda array: to_tensor(array, CPU), arrays)
        n_classes = net.predict_proba(rows).shape[-1] if is_classifier(net) else 0
        labels = Labels(np.arange(n_classes))

    predict = _prediction_function(net)
    net._set_training(False)
    input_names = nets.features(flow, spec, isinstance(x, dict))
    if isinstance(net, KerasNet):
        nets.check_features(flow, x, input_names, allow_nan=bool(net.allow_nan))

    outputs = nets.through_model(flow.graph, predict, _modules_of(net), x, input_names)
    if not is_classifier(net):
        return outputs
    label = nets.label(flow.graph, outputs[0], labels)
    return [label, *outputs]


def _prediction_function(net: NeuralNet) -> Callable[[Any], Any]:
    """Return the function that the graph is to hold, from input tensors to the prediction."""
    nonlinearity = net._get_predict_nonlinearity()

    def predict(x: Any) -> Any:
        batch = Batch(x, None)
        if isinstance(net, KerasTransformer):
            return net._features(batch)

        output = net.evaluation_step(batch)
        if isinstance(output, tuple) and not isinstance(net, KerasNet):
            output = output[0]  # skorch predicts from the first of a torch module's outputs.
        return nonlinearity(output)

    return predict
