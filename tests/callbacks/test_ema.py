"""`EMA` averages the weights once per update, and training goes on from the raw ones."""

import pickle

from skorch_keras_accel.callbacks import EMA

import pytest
import torch
from helpers import On, assert_same_weights, classification, distance, weights, with_scaler
from marks import both_nets
from sklearn.metrics import log_loss
from skorch.dataset import ValidSplit
from torch.optim.swa_utils import get_ema_multi_avg_fn

X, y = classification(48)


@both_nets
class TestEMA:
    def learnable(self, net):
        return [param.detach().cpu().clone() for _, param in net.get_all_learnable_params()]

    def test_averages_once_per_real_update_as_torch_does(self, make):
        seen = []

        def record(net, training, **_):
            if training and not (seen and all(map(torch.equal, seen[-1], self.learnable(net)))):
                seen.append(self.learnable(net))

        def net(*callbacks):
            accelerator = with_scaler(2.0**21, mixed_precision="fp16")
            params = {"gradient_accumulation_steps": 2, "max_epochs": 5, "lr": 0.05}
            return make(accelerator=accelerator, callbacks=list(callbacks), **params).fit(X, y)

        net(On("on_batch_end", record))
        average, *updates = seen[1:]
        assert 3 < len(updates) < 14  # Some of the 15 windows overflowed.
        for update in updates:
            get_ema_multi_avg_fn(0.7)(average, update, None)
        torch.testing.assert_close(self.learnable(net(EMA(0.7))), average)

    def test_validates_with_the_average_and_trains_on_from_the_raw_weights(self, make):
        params = {"train_split": ValidSplit(3), "lr": 0.1}
        plain = make(max_epochs=4, **params).fit(X, y)
        net = make(callbacks=[EMA(0.9)], **params).fit(X, y)
        net = pickle.loads(pickle.dumps(net)).partial_fit(X, y)
        assert net.history[:, "train_loss"] == plain.history[:, "train_loss"]
        assert distance(net, plain) > 0.01
        expected = log_loss(y[:16], net.predict_proba(X[:16]))
        assert net.history[-1, "valid_loss"] == pytest.approx(expected, rel=1e-5)

    def test_training_goes_on_from_weights_that_the_user_loads(self, make, tmp_path):
        other = make(random_state=1).fit(X, y)
        other.save_params(f_params=tmp_path / "p")
        net = make(callbacks=[EMA(0.9)]).fit(X, y)
        net.load_params(f_params=tmp_path / "p")
        assert_same_weights(net.set_params(lr=0.0).partial_fit(X, y), weights(other))

    def test_a_refused_fit_keeps_the_raw_weights(self, make):
        net, twin = (make(callbacks=[EMA(0.9)]).fit(X, y) for _ in range(2))
        with pytest.raises(ValueError, match="mixed_precision"):
            net.set_params(mixed_precision="fp4").fit(X, y)
        net.set_params(mixed_precision=None, batch_size=99, iterator_train__drop_last=True)
        with pytest.raises(ValueError, match="no batches"):
            net.partial_fit(X, y)
        assert_same_weights(net, twin)
        assert_same_weights(net.set_params(batch_size=8).partial_fit(X, y), twin.partial_fit(X, y))

    def test_a_bad_decay_is_refused(self, make):
        with pytest.raises(ValueError, match="decay"):
            make(callbacks=[EMA(1)]).fit(X, y)
