"""Refuses a net that predicts through code that its graph would not contain."""

from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import Dataset
from skorch.hf import AccelerateMixin as SkorchAccelerateMixin
from torch.utils.data import DataLoader

from .._utils.overrides import overrides
from ..classifier import KerasClassifier
from ..mixin import AccelerateMixin
from ..regressor import KerasRegressor
from ..transformer import KerasTransformer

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


def check_prediction_path(net: NeuralNet) -> None:
    """Raise if the net predicts through code that the graph would not contain."""
    for name in UNTRACED_METHODS:
        if overrides(net, name, *STOCK_NETS):
            raise ValueError(
                f"it overrides {name}, which the graph would not contain. Move that code into the "
                "model, `infer` or `predict_nonlinearity`."
            )

    replaced = _replaced_loading_parameter(net)
    if replaced is not None:
        advice = "Move that code into the model or into a step of a pipeline."
        if replaced == "dataset":
            advice += (
                " If it only reads files, set dataset=skorch.dataset.Dataset, and pass an example "
                "of the arrays that it reads."
            )
        raise ValueError(f"the graph would not contain the code of its {replaced}. {advice}")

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
