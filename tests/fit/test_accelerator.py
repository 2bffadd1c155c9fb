"""The user's Accelerator, or the launcher in its absence, governs a fit."""

import inspect
import pickle
import re
from functools import partial
from pathlib import Path

from skorch_keras_accel import KerasClassifier, vectorized

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import AutocastKwargs, GradScalerKwargs, TorchDynamoPlugin
from helpers import (
    QUIET,
    On,
    TorchMLP,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    distance,
    mlp,
    torch_net,
    weights,
    with_scaler,
)
from marks import both_nets
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import GradientNormClipping, LRScheduler

X, y = classification()


def learnable(net):
    return [param for _, param in net.get_all_learnable_params()]


def by_norm(net):
    net.accelerator.clip_grad_norm_(learnable(net), 0.2)


def by_value(net):
    net.accelerator.clip_grad_value_(learnable(net), 0.05)


def by_hand(net):
    net.accelerator.unscale_gradients(net.optimizer_)
    torch.nn.utils.clip_grad_norm_(learnable(net), 0.2)


def clipping(base, clip):
    class Clipping(base):
        def train_step_single(self, batch, **fit_params):
            step = super().train_step_single(batch, **fit_params)
            if self.accelerator.sync_gradients:
                clip(self)
            return step

    if base is TorchNet:
        return partial(torch_net, Clipping)
    return partial(Clipping, mlp, **QUIET, optimizer="sgd", lr=0.1)


def clip_values(net, **_):
    torch.nn.utils.clip_grad_value_(learnable(net), 0.05)


@pytest.mark.parametrize("base", [TorchNet, KerasClassifier])
@pytest.mark.parametrize("clip", [by_norm, by_value, by_hand])
@pytest.mark.parametrize("steps", [1, 3])
def test_clipping_in_a_step_method_acts_on_unscaled_gradients(base, clip, steps):
    accelerator = with_scaler(mixed_precision="fp16", gradient_accumulation_steps=steps)
    scaler = accelerator.scaler
    net = clipping(base, clip)(accelerator=accelerator).fit(X, y)
    callback = (
        On("on_grad_computed", clip_values) if clip is by_value else GradientNormClipping(0.2)
    )
    plain = partial(clipping(base, id), accelerator=accelerator, mixed_precision="no")
    accelerator.scaler, restored = None, accelerator.scaler
    expected = plain(batch_size=8 * steps, gradient_accumulation_steps=1, callbacks=[callback])
    assert_same_weights(net, expected.fit(X, y), 2e-3)
    assert distance(net, plain().fit(X, y)) > 0.02
    assert restored is scaler
    assert accelerator.sync_gradients


def test_clipping_by_value_does_not_hide_an_overflow():
    handlers = [GradScalerKwargs(init_scale=2.0**40)]
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers)
    net = clipping(TorchNet, by_value)(accelerator=accelerator, max_epochs=1).initialize()
    before = weights(net)
    assert_same_weights(net.partial_fit(X, y), before)
    assert net.scaler_.get_scale() == 2.0**32


@both_nets
def test_callbacks_learn_from_the_accelerator_how_a_batch_has_ended(make):
    handlers, seen = [GradScalerKwargs(init_scale=2.0**40, backoff_factor=2.0**-32)], []
    accelerator = Accelerator(
        mixed_precision="fp16", gradient_accumulation_steps=3, kwargs_handlers=handlers
    )

    def note(net, **_):
        seen.append((accelerator.sync_gradients, accelerator.optimizer_step_was_skipped))

    make(accelerator=accelerator, callbacks=[On("on_batch_end", note)], max_epochs=1).fit(X, y)
    assert [each for each, _ in seen] == [False, False, True] * 2 + [False, True]
    assert [index for index, (_, skipped) in enumerate(seen) if skipped] == [2]
    assert not accelerator.optimizer_step_was_skipped


def saving(folder):
    return On("on_epoch_end", lambda net, **_: net.accelerator.save_state(folder(net)))


@pytest.mark.parametrize("make", [classifier, partial(torch_net, optimizer=torch.optim.Adam)])
def test_save_state_and_load_state_in_callbacks_resume_a_fit(make, tmp_path):
    accelerator = Accelerator()
    whole = make(accelerator=accelerator, max_epochs=4)
    whole.set_params(callbacks=[saving(lambda net: tmp_path / str(len(net.history)))]).fit(X, y)
    loading = On("on_train_begin", lambda net, **_: accelerator.load_state(tmp_path / "2"))
    resumed = make(accelerator=accelerator, callbacks=[loading]).fit(X, y)
    assert_same_weights(resumed, whole)
    assert resumed.history[:, "train_loss"] == whole.history[:, "train_loss"]
    assert_same_weights(make().load_state(tmp_path / "4" / "net.safetensors"), whole)

    accelerator.save_state(tmp_path / "2-after")
    assert not (tmp_path / "2-after" / "net.safetensors").exists()
    loading.function = lambda net, **_: accelerator.load_state(tmp_path / "2-after")
    with pytest.warns(UserWarning, match="does not restore the net"):
        resumed.fit(X, y)


@both_nets
def test_a_net_can_be_registered_for_checkpoints_outside_a_fit(make, tmp_path):
    accelerator = Accelerator()
    net = make(accelerator=accelerator).fit(X, y)
    accelerator.register_for_checkpointing(net)
    accelerator.save_state(tmp_path)
    saved = weights(net)
    net.partial_fit(X, y)
    accelerator.load_state(tmp_path)
    assert_same_weights(net, saved)


def test_each_fit_of_a_vectorized_search_saves_itself(tmp_path):
    callbacks = [saving(lambda net: tmp_path / str(net.lr))]
    net, rates = classifier(accelerator=Accelerator(), callbacks=callbacks), [0.01, 0.02, 0.03]
    with vectorized(progress=False):
        GridSearchCV(net, {"lr": rates}, cv=2, refit=False, error_score="raise").fit(X, y)
    for rate in rates:
        loaded = classifier().load_state(tmp_path / str(rate) / "net.safetensors")
        assert loaded.optimizer_.param_groups[0]["lr"] == pytest.approx(rate)


@both_nets
def test_the_launchers_settings_apply_without_an_accelerator(make, monkeypatch):
    expected = make(mixed_precision="bf16", gradient_accumulation_steps=4).fit(X, y)
    plain = make().fit(X, y)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    assert_same_weights(make().fit(X, y), expected)
    assert_same_weights(make(mixed_precision="no", gradient_accumulation_steps=1).fit(X, y), plain)


@both_nets
@pytest.mark.parametrize("source", ["accelerator", "launcher"])
def test_dynamo_backend_compiles_the_fit(make, source, monkeypatch):
    expected, counters = make().fit(X, y), torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    if source == "launcher":
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")
    accelerator = Accelerator(dynamo_backend="aot_eager") if source == "accelerator" else None
    net = make(accelerator=accelerator).fit(X, y)
    assert counters["aot_autograd"]["ok"] > 0
    assert type(net.module_) is type(expected.module_)
    assert_same_weights(pickle.loads(pickle.dumps(net)), expected, 1e-5)


def test_dynamo_backend_is_refused_for_a_step_that_cannot_be_traced():
    with pytest.raises(ValueError, match="dynamo_backend cannot be honoured"):
        classifier(accelerator=Accelerator(dynamo_backend="eager"), engine="eager").fit(X, y)


def test_a_compiled_step_may_reuse_the_memory_of_its_results():
    """That is what inductor's "reduce-overhead" mode does on a GPU."""

    def reusing(graph, _):
        kept = []

        def run(*args):
            results = graph(*args)
            kept[:] = kept or [torch.empty_like(each) for each in results]
            return [target.copy_(each) for target, each in zip(kept, results, strict=True)]

        return run

    net, expected = classifier(compile=True, compile__backend=reusing), classifier().fit(X, y)
    for ours, theirs in zip(net.fit(X, y).history, expected.history, strict=True):
        assert ours["batches"] == [pytest.approx(each, abs=1e-5) for each in theirs["batches"]]


@both_nets
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_autocast_handler_applies(make, precision):
    expected, handlers = make().fit(X, y), [AutocastKwargs(enabled=False)]
    accelerator = Accelerator(mixed_precision=precision, kwargs_handlers=handlers)
    net = make(accelerator=accelerator, unwrap_after_train=False).fit(X, y)
    assert_same_weights(net, expected, 1e-6)
    for each in (net, pickle.loads(pickle.dumps(net))):
        np.testing.assert_allclose(each.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(("with_optimizer", "steps"), [(True, 2), (False, 8)])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_step_scheduler_with_optimizer_decides_when_a_schedule_steps(with_optimizer, steps):
    accelerator = Accelerator(
        gradient_accumulation_steps=4, step_scheduler_with_optimizer=with_optimizer
    )
    schedule = LRScheduler("ExponentialLR", gamma=0.5, step_every="batch")
    net = torch_net(accelerator=accelerator, callbacks=[schedule], max_epochs=1).fit(X, y)
    assert net.optimizer_.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**steps)


REFUSED = {
    "dispatch_batches": {"dataloader_config": DataLoaderConfiguration(dispatch_batches=True)},
    "data_seed": {"dataloader_config": DataLoaderConfiguration(data_seed=1)},
    "use_stateful": {"dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)},
    "use_regional": {"dynamo_plugin": TorchDynamoPlugin("eager", use_regional_compilation=True)},
}


@both_nets
@pytest.mark.parametrize("name", REFUSED)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(make, name):
    with pytest.raises(ValueError, match=f"{name}.* is not supported"):
        make(accelerator=Accelerator(**REFUSED[name])).fit(X, y)


def test_settings_that_a_net_meets_anyway_change_nothing():
    config = DataLoaderConfiguration(True, non_blocking=True, use_seedable_sampler=True)
    net = torch_net(module=TorchMLP, accelerator=Accelerator(dataloader_config=config)).fit(X, y)
    assert_same_weights(net, torch_net().fit(X, y))


def test_the_manual_lists_every_argument_and_method_of_the_accelerator():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    section = page.split("### The `Accelerator`")[1].split("\n### ")[0]
    first_cells = (line.split("|")[1] for line in section.splitlines() if line.startswith("|"))
    listed = {name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)}
    names = {*inspect.signature(Accelerator).parameters}
    names |= {*inspect.signature(DataLoaderConfiguration).parameters}
    names |= {name for name, _ in inspect.getmembers(Accelerator, callable) if name[0] != "_"}
    assert names - listed == set()
