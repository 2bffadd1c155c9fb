"""`to_onnx`: a fitted net or pipeline as a graph that runs without Python."""

import copy
from typing import TYPE_CHECKING, Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import Dataset
from skorch.hf import AccelerateMixin as SkorchAccelerateMixin
from skorch.utils import to_tensor
from torch.utils.data import DataLoader

from ._data import Batch, map_arrays
from ._data.inputs import InputSpec
from ._targets import Labels
from ._utils.overrides import overrides
from ._utils.seeding import CPU, seeded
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
MOST_ROWS = 1024

#: The graph holds a net's `evaluation_step`, `infer` and nonlinearity, but none of these.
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
        A net, a pipeline, a `TransformedTargetRegressor` or a refitted search. It is not changed.
    X : array-like, dict of arrays or data frame
        Some rows, of which the first 1,024 are used. The graph takes their dtypes, and any number
        of rows. Its input is "X" for an array; else there is one for each key or column.

    Returns
    -------
    onnx.ModelProto
        A classifier's outputs are "label" and "probabilities". Other estimators have "variable",
        or one output for each of the model's.

    Raises
    ------
    ValueError
        If a step, one of its options or an overridden method cannot be exported; or if onnxruntime
        does not give the estimator's results for X, and for rows that are made from X.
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
    example = data.rows_of(X, np.arange(np.clip(n_rows, FEWEST_ROWS, MOST_ROWS)) % n_rows)

    with seeded(0):
        estimator = _copy_on_cpu(estimator)
        # An estimator that is not fitted, or a wrong X, fails here with its usual error.
        method = "predict" if hasattr(estimator, "predict") else "transform"
        getattr(estimator, method)(copy.deepcopy(example))

        built = graph.Graph()
        inputs = {name: built.input(name, array) for name, array in data.as_arrays(example).items()}
        tensors = steps.Converter(_add_net).outputs(estimator, data.Flow(built, example, inputs))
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
    copies: dict[int, Any] = {}
    estimator = copy.deepcopy(estimator, copies)
    for net in copies.values():
        if isinstance(net, NeuralNet) and net.initialized_:
            vars(net).update(accelerator=None, engine="eager")
            net.set_params(device="cpu")
            if not isinstance(net, AccelerateMixin):  # skorch's own nets leave the move to us.
                for name in net._modules:
                    getattr(net, name + "_").to(CPU)
    return estimator


def _check_prediction_path(net: NeuralNet) -> None:
    """Raise if the net predicts through code that the graph would not contain."""
    for name in UNTRACED_METHODS:
        if overrides(net, name, *STOCK_NETS):
            raise ValueError(
                f"it overrides {name}, which the graph would not contain. Move that code into the "
                "model, `infer` or `predict_nonlinearity`."
            )
    is_replaced = {
        "dataset": net.dataset is not Dataset,
        "iterator_valid": net.iterator_valid is not DataLoader,
        "iterator_valid__collate_fn": "collate_fn" in net.get_params_for("iterator_valid"),
    }
    replaced = [name for name in is_replaced if is_replaced[name]]
    if replaced:
        raise ValueError(
            f"the graph would not contain the code of its {replaced[0]}. Move that code into the "
            "model or into a step of a pipeline."
        )
    if getattr(net, "threshold", 0.5) != 0.5:  # skorch's binary classifier has one.
        raise ValueError("its threshold is not 0.5. Apply yours to the exported probabilities.")


def _add_net(net: NeuralNet, flow: "Flow") -> list[str]:
    """Add a net that is on the CPU to a graph, and return its outputs."""
    from ._onnx import data, nets

    _check_prediction_path(net)
    rows = data.rows_of(flow.example, np.arange(FEWEST_ROWS))
    if isinstance(net, KerasNet):
        net._ready_to_predict()
        spec, labels = net._model_state.inputs, net._model_state.targets
        x = spec.to_tensors(map_arrays(data.plain, net._check_X(rows)), CPU)
    else:
        x = rows if isinstance(rows, dict) else data.plain(rows)
        spec, x = InputSpec(), map_arrays(lambda each: to_tensor(each, CPU), x)
        n_classes = net.predict_proba(rows).shape[-1] if is_classifier(net) else 0
        labels = Labels(np.arange(n_classes))
    nonlinearity = net._get_predict_nonlinearity()

    def predict(x: Any) -> Any:
        if isinstance(net, KerasTransformer):
            return net._features(Batch(x, None))
        output = net.evaluation_step(Batch(x, None))
        is_first_only = isinstance(output, tuple) and not isinstance(net, KerasNet)  # As in skorch.
        return nonlinearity(output[0] if is_first_only else output)

    net._set_training(False)
    modules = [getattr(net, name + "_") for name in net._modules]
    names = nets.features(flow, spec, isinstance(x, dict))
    if isinstance(net, KerasNet):
        nets.check_features(flow, x, names, allow_nan=net.allow_nan)
    outputs = nets.through_model(flow.graph, predict, modules, x, names)
    return [nets.label(flow.graph, outputs[0], labels), *outputs] if is_classifier(net) else outputs
