"""A torch module that returns a mapping trains by its "logits"."""

from skorch_keras_accel import AccelerateMixin
from skorch_keras_accel.callbacks import ResumeCheckpoint

import numpy as np
import pytest
import torch
from helpers import TorchMLP, TorchNet, assert_same_weights, classification, torch_net
from skorch import NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import EpochScoring
from skorch.dataset import ValidSplit
from torch import nn

X, y = classification(45)


class Mapped(TorchMLP):
    def forward(self, x):
        # A transformers model also returns a cache, which is no tensor.
        return {"logits": super().forward(x), "cache": object()}


class WithInput(TorchMLP):
    def forward(self, x):
        return {"logits": super().forward(x), "input": x}


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"mixed_precision": "bf16", "gradient_accumulation_steps": 2},
        {"predict_nonlinearity": torch.sigmoid},
    ],
    ids=["plain", "bf16 and accumulation", "nonlinearity"],
)
def test_a_net_does_with_the_logits_what_it_does_with_a_tensor(params):
    def fit(module):
        callbacks = [EpochScoring("neg_log_loss", name="score", on_train=True)]
        callbacks = [] if "predict_nonlinearity" in params else callbacks
        net = torch_net(module=module, train_split=ValidSplit(3), callbacks=callbacks, **params)
        return net.fit(X, y)

    net, expected = fit(Mapped), fit(TorchMLP)
    assert_same_weights(net, expected)
    for key in expected.history[-1].keys() - {"dur"}:
        assert net.history[-1, key] == expected.history[-1, key]
    np.testing.assert_array_equal(net.predict_proba(X), expected.predict_proba(X))
    np.testing.assert_array_equal(net.predict(X), expected.predict(X))
    assert torch.equal(net.forward(X), expected.forward(X))


class OneOutput(nn.Linear):
    def __init__(self, is_mapped):
        super().__init__(6, 1)
        self.is_mapped = is_mapped

    def forward(self, x):
        output = super().forward(x)
        return {"logits": output} if self.is_mapped else output


@pytest.mark.parametrize(
    ("base", "target"),
    [(NeuralNetBinaryClassifier, np.float32(y == 0)), (NeuralNetRegressor, X[:, :1])],
)
def test_a_binary_classifier_and_a_regressor_train_as_skorch_does_on_a_tensor(base, target):
    def predictions(cls, is_mapped):
        torch.manual_seed(0)
        net = cls(OneOutput(is_mapped), train_split=None, max_epochs=2, verbose=0, device="cpu")
        return net.fit(X, target).predict_proba(X)

    mixed = type("Mixed", (AccelerateMixin, base), {})
    np.testing.assert_allclose(predictions(mixed, True), predictions(base, False), atol=1e-6)


class OfMapping(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output["logits"] + 0 * output["input"].sum(), target)


class OwnLoss(TorchNet):
    def get_loss(self, y_pred, *args, **kwargs):
        return super().get_loss(y_pred, *args, **kwargs) + 0 * y_pred["input"].sum()


class OwnInfer(TorchNet):
    def infer(self, x):
        return super().infer(x)["logits"]


@pytest.mark.parametrize(
    "params",
    [
        {"criterion": OfMapping},
        {"cls": OwnLoss},
        {"cls": OwnInfer},
        {"predict_nonlinearity": lambda output: output["logits"].softmax(1)},
    ],
    ids=["criterion", "get_loss", "infer", "nonlinearity"],
)
def test_code_of_the_users_gets_the_whole_mapping(params):
    net = torch_net(module=WithInput, **params).fit(X, y)
    np.testing.assert_array_equal(net.predict_proba(X), torch_net().fit(X, y).predict_proba(X))


class OfTensor(nn.Module):
    def forward(self, output, target):
        return nn.functional.cross_entropy(output, target)


def test_a_criterion_that_cannot_work_is_told_what_to_do():
    with pytest.raises(ValueError, match=r"NLLLoss is for probabilities.*CrossEntropyLoss"):
        torch_net(module=Mapped, criterion=nn.NLLLoss).fit(X, y)
    with pytest.raises(TypeError, match=r"take output\['logits'\]"):
        torch_net(module=Mapped, criterion=OfTensor).fit(X, y)


@pytest.mark.slow
def test_two_processes_train_by_the_logits_and_leave_out_a_frozen_base(tmp_path):
    class Net(AccelerateMixin, NeuralNetClassifier):  # Its workers load no Keras.
        pass

    class Module(nn.Sequential):
        def __init__(self):
            base = nn.Linear(520, 520).requires_grad_(False)
            super().__init__(nn.Linear(6, 520), base, nn.Linear(520, 3))

        def forward(self, x):
            return {"logits": super().forward(x), "cache": object()}

    def make(**params):
        return torch_net(Net, Module, train_split=ValidSplit(3), lr=0.01, **params)

    saver = ResumeCheckpoint(tmp_path)
    net = make(num_processes=2, callbacks=[saver]).fit(X, y)
    expected = make().fit(X, y)
    assert_same_weights(net, expected, atol=1e-5)
    assert net.history[:, "valid_acc"] == expected.history[:, "valid_acc"]

    (path,) = tmp_path.glob("*.safetensors")
    assert path.stat().st_size < 520**2
    assert_same_weights(make().load_state(path), net)
