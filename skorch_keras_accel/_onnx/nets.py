"""A net's part of an exported graph: from X to its inputs, through the model, and to labels."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from skorch import NeuralNet
from skorch.utils import to_tensor

from .._data import Batch, map_arrays, text
from .._data.inputs import InputSpec
from .._targets import Labels
from .._utils.devices import CPU
from ..mixin import AccelerateMixin
from ..net import KerasNet
from ..transformer import KerasTransformer
from . import predictors, raw_tables, torch_export
from .arithmetic import Numbers
from .data import Flow, plain, rows_of
from .graph import Graph
from .net_checks import check_prediction_path

#: torch takes an axis of size 1 for a constant, so a shorter example is repeated.
FEWEST_ROWS = 3


def copy_on_cpu(estimator: BaseEstimator) -> BaseEstimator:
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


def add_net(net: NeuralNet, flow: Flow) -> list[str]:
    """Add a net that is on the CPU to a graph, and return the names of the net's outputs."""
    check_prediction_path(net)
    rows = rows_of(flow.example, np.arange(FEWEST_ROWS))
    is_keras = isinstance(net, KerasNet)
    interface = _keras_interface(net, rows) if is_keras else _torch_interface(net, rows)
    predict = _prediction_function(net)
    net._set_training(False)

    x = interface.x
    names = _features(flow, interface.spec, is_named=isinstance(x, dict))
    if is_keras:
        _check_features(flow, x, names, allow_nan=bool(net.allow_nan))

    outputs = torch_export.add_model(flow.graph, predict, _modules_of(net), x, names)
    if not is_classifier(net):
        return outputs
    label = predictors.label(flow.graph, outputs[0], interface.targets)
    return [label, *outputs]


@dataclass
class _Interface:
    """What goes into a net's model, and what its output means."""

    spec: InputSpec
    #: An example of the model's input, as a tensor or a dict of tensors.
    x: Any
    #: What the net knows of y. A classifier has `Labels`.
    targets: Any


def _keras_interface(net: KerasNet, rows: Any) -> _Interface:
    if text.is_text(rows):
        raise ValueError(
            "the graph would not contain its preprocessor. Pass tokens as X, such as "
            "net.module_.preprocessor(texts)."
        )
    net._ready_to_predict()
    fitted = net._fitted_model
    arrays = map_arrays(plain, net._check_X(rows))
    x = fitted.inputs.to_tensors(arrays, CPU)
    return _Interface(fitted.inputs, x, fitted.targets)


def _torch_interface(net: NeuralNet, rows: Any) -> _Interface:
    """A torch net knows nothing of its inputs, and its labels are the numbers of its classes."""
    arrays = rows if isinstance(rows, dict) else plain(rows)
    x = map_arrays(lambda array: to_tensor(array, CPU), arrays)
    n_classes = net.predict_proba(rows).shape[-1] if is_classifier(net) else 0
    return _Interface(InputSpec(), x, Labels(np.arange(n_classes)))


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


def _features(flow: Flow, spec: InputSpec, *, is_named: bool) -> Any:
    """Return the graph's tensor for each of the model's inputs, nested as the model takes them.

    `is_named` tells whether the model takes a dict.
    """
    if spec.categories is not None:
        return raw_tables.encode(flow, spec.categories, spec.code_tables)
    if spec.input_columns is not None:
        table = flow.as_tensor()
        return {
            name: flow.graph.columns(table, [position])
            for name, position in spec.input_columns.items()
        }
    return dict(flow.tensors) if is_named else flow.as_tensor()


def _check_features(flow: Flow, x: Any, names: Any, *, allow_nan: bool) -> None:
    """Make the graph fail on numbers that a Keras net's `predict` refuses.

    `x` is an example of the model's input, and `names` is the result of `_features`.
    """
    if not any(array.dtype.kind == "f" for array in flow.arrays.values()):
        return

    if isinstance(x, dict):
        for key, example in x.items():
            _check_input(flow.graph, names[str(key)], example, allow_nan=allow_nan)
    else:
        _check_input(flow.graph, names, x, allow_nan=allow_nan)


def _check_input(graph: Graph, tensor: str, example: torch.Tensor, *, allow_nan: bool) -> None:
    if not example.numel():
        return
    numbers = Numbers.cast(graph, tensor)
    if example.is_floating_point():
        numbers.require_finite("The net", allow_nan=allow_nan)
    else:
        is_whole = numbers.equals(numbers.apply("Floor"))
        reason = "The net got a fraction or NaN for an input of integers"
        graph.fail_if_any(graph.add("Not", is_whole), reason)
