"""`EMA` averages the weights once per update, and training goes on from the raw ones."""

import pickle

from skorch_keras_accel._utils import disk
from skorch_keras_accel.callbacks import EMA

import pytest
import torch
from helpers import On, assert_same_weights, classification, distance, weights, with_scaler
from marks import both_nets
from sklearn.metrics import log_loss
from skorch.callbacks import Freezer, Unfreezer
from skorch.dataset import ValidSplit
from torch.optim.swa_utils import get_ema_multi_avg_fn

X, y = classification(48)


def decay_of_a_plain_mean(n_updates):
    return n_updates / (n_updates + 1)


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

    def test_a_function_gives_the_decay_of_each_update(self, make):
        seen = []
        record = On("on_batch_end", lambda net, **_: seen.append(self.learnable(net)))
        make(callbacks=[record], max_epochs=4).fit(X, y)
        mean_of_all = [torch.stack(values).mean(0) for values in zip(*seen, strict=True)]

        net = make(callbacks=[EMA(decay_of_a_plain_mean)]).fit(X, y)
        net = pickle.loads(pickle.dumps(net)).partial_fit(X, y)
        torch.testing.assert_close(self.learnable(net), mean_of_all)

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

    @pytest.mark.parametrize(("frozen_at", "unfrozen_at"), [(1, 3), (2, 9), (2, 4)])
    def test_a_frozen_weight_has_no_average(self, make, frozen_at, unfrozen_at):
        first_name, _ = next(make().fit(X, y).get_all_learnable_params())
        before_step, after_step, has_average = [], [], []

        def first(net):
            return self.learnable(net)[0]

        def begin(net, **_):
            before_step.append(first(net))

        def end(net, **_):
            after_step.append(first(net))
            has_average.append(dict(net.callbacks_)["EMA"].average_[0] is not None)

        freezing = [Freezer(first_name, at=frozen_at), Unfreezer(first_name, at=unfrozen_at)]
        watching = [On("on_batch_begin", begin), On("on_batch_end", end)]
        net = make(callbacks=[EMA(0.7), *freezing, *watching], max_epochs=4, lr=0.1).fit(X, y)

        epochs = [1 + step // 6 for step in range(24)]
        assert has_average == [not frozen_at <= epoch < unfrozen_at for epoch in epochs]
        average = before_step[6 * (frozen_at - 1)]
        for step, epoch in enumerate(epochs):
            if epoch >= unfrozen_at:
                average = 0.7 * average + 0.3 * after_step[step]
        torch.testing.assert_close(first(net), average)

    def test_a_stored_average_of_a_frozen_weight_is_dropped(self, make):
        net = make(callbacks=[EMA(0.9)]).fit(X, y)
        _, first = next(net.get_all_learnable_params())
        first.requires_grad = False
        before = self.learnable(net)[0]

        net = pickle.loads(pickle.dumps(net)).partial_fit(X, y)
        assert torch.equal(self.learnable(net)[0], before)
        ema = dict(net.callbacks_)["EMA"]
        assert ema.average_[0] is None
        assert ema.raw_[0] is None

    def test_weights_on_disk_are_swapped_by_their_files(self, make, monkeypatch):
        monkeypatch.setattr(disk, "LARGE_TENSOR_BYTES", 1)
        net = make(callbacks=[EMA(0.9)]).fit(X, y)
        ema = dict(net.callbacks_)["EMA"]
        average = ema.average_[0].clone()
        raw = ema.raw_[0].clone()
        _, first = next(net.get_all_learnable_params())
        first.data = disk.store(first)

        def in_file(tensor):
            return disk.mapped(disk.path_of(tensor), tensor.dtype, tensor.shape)

        ema.on_epoch_begin(net)
        assert torch.equal(in_file(first), raw)
        ema.on_epoch_end(net)
        assert torch.equal(in_file(first), average)
        assert torch.equal(in_file(ema.raw_[0]), raw)
