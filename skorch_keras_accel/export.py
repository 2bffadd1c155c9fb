"""`to_onnx`: a fitted net or pipeline as a graph that runs without Python."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNet
from skorch.utils import to_tensor

from ._data import Batch, map_arrays
from ._feeding.inputs import InputSpec
from ._targets import Labels
from ._utils.seeding import CPU, seeded
from ._utils.types import Data
from .net import KerasNet
from .transformer import KerasTransformer

if TYPE_CHECKING:
    import onnx

    from ._onnx.data import Flow

#: torch takes an axis of size 1 for a constant, so a shorter example is repeated.
FEWEST_ROWS = 3
MOST_ROWS = 1024


def to_onnx(estimator: BaseEstimator, X: Data) -> "onnx.ModelProto":
    """Export a fitted net, or a pipeline with nets in it, and check the result on an example.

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
        If a step cannot be exported, or onnxruntime does not give the estimator's results for X.
    """
    try:
        from ._onnx import check, data, graph, steps
    except ModuleNotFoundError as error:
        raise ImportError(
            f"to_onnx needs {error.name}. Install skorch-keras-accel[onnx]."
        ) from None

    if not (n_rows := data.count_rows(X)):
        raise ValueError("X has no rows. Pass some, as an example of the graph's input.")
    example = data.rows_of(X, np.arange(np.clip(n_rows, FEWEST_ROWS, MOST_ROWS)) % n_rows)
    with seeded(0):
        expected, built = check.predictions(estimator, example), graph.Graph()
        inputs = {name: built.input(name, each) for name, each in data.as_arrays(example).items()}
        tensors = steps.Converter(_add_net).outputs(estimator, data.Flow(built, example, inputs))
        for (name, like), tensor in zip(expected.items(), tensors, strict=True):
            built.output(name, tensor, like)
        check.check(model := built.model(), estimator, [example, data.rows_of(X, np.arange(1))])
    return model


def _add_net(original: NeuralNet, flow: "Flow") -> list[str]:
    """Add a net to a graph, and return its outputs. Exporting works on a copy, on the CPU."""
    from ._onnx import data, nets

    if getattr(original, "threshold", 0.5) != 0.5:  # skorch's binary classifier has one.
        raise ValueError("its threshold is not 0.5; apply yours to the exported probabilities")
    net = copy.deepcopy(original)
    vars(net).update(accelerator=None, engine="eager")
    net.set_params(device="cpu")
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
    outputs = nets.through_model(flow.graph, predict, modules, x, names)
    return [nets.label(flow.graph, outputs[0], labels), *outputs] if is_classifier(net) else outputs
