"""Fits in a mode of accelerate, such as DeepSpeed or XLA, which the tests repeat without it.

Run as a script with a directory, into which each process pickles what came of every case in each of
the modes that the variable MODES names.
"""

import os
import pickle
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import launched
import prepared_state
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from helpers import On, TorchNet, weights
from launched import VALID, WEIGHT, X, outcome, summary, y
from skorch import callbacks
from skorch.dataset import ValidSplit

net, plain = (partial(f, gradient_accumulation_steps=1) for f in (launched.net, launched.plain))
ADAM = {"optimizer": torch.optim.Adam, "lr": 0.01}


class AsForSkorch(TorchNet):
    def train_step_single(self, batch):
        self.module_.train()
        y_pred = self.infer(batch[0])
        loss = self.get_loss(y_pred, batch[1])
        (self.accelerator.backward if self.accelerator else torch.Tensor.backward)(loss)
        return {"loss": loss, "y_pred": y_pred}


def halving():
    return [callbacks.LRScheduler("StepLR", step_size=1, gamma=0.5)]


def scored(net, **_):
    net.history.record("score", net.score(X, y))


#: Each takes an accelerator or None, and gives a fitted net that does not depend on that.
EQUAL = {
    "configured": lambda a: plain(accelerator=a, gradient_accumulation_steps=None if a else 2).fit(
        X, y
    ),
    "plain": lambda a: plain(accelerator=a, **ADAM).fit(X, y),
    "large gradients": lambda a: plain(
        accelerator=a, criterion__reduction="sum", optimizer=torch.optim.SGD, lr=0.001
    ).fit(X, y),
    "two fits": lambda a: (
        plain(accelerator=a, optimizer__param_groups=[("last.*", {"momentum": 0.9})])
        .fit(X, y)
        .partial_fit(X, y)
    ),
    "validation": lambda a: plain(accelerator=a, train_split=ValidSplit(0.26)).fit(X, y),
    "accumulation": lambda a: plain(accelerator=a, gradient_accumulation_steps=4).fit(X, y),
    "schedule": lambda a: plain(accelerator=a, callbacks=halving(), **ADAM).fit(X, y),
    "class weights": lambda a: plain(
        accelerator=a, criterion__weight=torch.tensor([1.0, 5, 0.1])
    ).fit(X, y),
    "predicting": lambda a: plain(accelerator=a, callbacks=[On("on_epoch_end", scored)]).fit(X, y),
    "own backward": lambda a: plain(cls=AsForSkorch, accelerator=a).fit(X, y),
    "batch norm": lambda a: plain(module=launched.Normed, accelerator=a, sync_batchnorm=True).fit(
        X[:80], y[:80]
    ),
}
KERAS = {
    "keras": lambda a: net(launched.penalized, accelerator=a, metrics=["acc"], **ADAM).fit(
        X, y, WEIGHT, **VALID
    ),
}
#: What each of these must raise.
REFUSED = {
    "the callback GradientNormClipping": lambda a: plain(
        accelerator=a, callbacks=[callbacks.GradientNormClipping(1)]
    ).fit(X, y),
    "cannot take up in mid-fit": lambda a: plain(
        accelerator=a, callbacks=[callbacks.Freezer("first.*", at=2)]
    ).fit(X, y),
    "with a torch optimizer": lambda a: net(accelerator=a).fit(X, y),
    "needs a closure": lambda a: plain(accelerator=a, optimizer=torch.optim.LBFGS).fit(X, y),
}


def afterwards(accelerator):
    """A fitted net is an ordinary one, and its accelerator is as before."""
    fitted = plain(accelerator=accelerator, **ADAM).fit(X, y)
    found = {"pickle": pickle.dumps(fitted), "proba": fitted.predict_proba(X)}
    found["held"] = len(accelerator._models + accelerator._optimizers)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found["further"] = weights(fitted.partial_fit(X, y))
    return found | {"warned": any("starts anew" in str(each.message) for each in caught)}


class FSDP1OnCPU(Accelerator):
    def get_state_dict(self, model):
        # accelerate has FSDP1 move the weights to the CPU and free them where they were. With
        # weights that are on the CPU already, the process then crashes.
        return model.state_dict()


def fsdp_accelerator(version, **options):
    """Return an accelerator in its FSDP mode, whose `prepare` then runs torch's FSDP on the CPU.

    accelerate enters that mode only on GPUs, so its state is set here as it would be there.
    """
    if version == 1:
        accelerator = FSDP1OnCPU(gradient_accumulation_steps=2)
        options.setdefault("use_orig_params", True)
    else:
        accelerator = Accelerator(gradient_accumulation_steps=2)
    options.setdefault("auto_wrap_policy", "size_based_wrap")
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, min_num_params=50, **options
    )
    for state in (PartialState(), accelerator.state):
        state.distributed_type = DistributedType.FSDP
        state.device = torch.device("cpu")  # FSDP1 refuses accelerate's "cpu:0".
    return accelerator


def make_accelerator(mode):
    if mode == "xla":
        return Accelerator(gradient_accumulation_steps=2)
    if mode.startswith("fsdp"):
        return fsdp_accelerator(int(mode[-1]))
    from accelerate import DeepSpeedPlugin

    config = {"zero_optimization": {"stage": int(mode[-1])}}
    config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))


def offloaded(accelerator, folder, optimizer):
    """With `offload_optimizer`, accelerate wants to replace any optimizer by DeepSpeed's Adam."""
    zero_config = accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"]
    with mock.patch.dict(zero_config, offload_optimizer={"device": "cpu"}):
        return prepared_state.resumed(accelerator, folder / "offloaded", optimizer=optimizer)


def resumed_gpt(mode, accelerator, folder):
    if mode.startswith("fsdp"):  # Wrapping by size would part the tied weights.
        accelerator = fsdp_accelerator(int(mode[-1]), auto_wrap_policy="transformer_based_wrap")
    params = {"build": prepared_state.gpt, "optimizer": prepared_state.ADAM_FOR_GPT}
    return prepared_state.resumed(accelerator, folder / "gpt", **params)


def results_in(mode, folder):
    accelerator = make_accelerator(mode)
    cases = EQUAL | KERAS
    refused = REFUSED
    optimizer_names = list(prepared_state.OPTIMIZERS)
    if mode.startswith("fsdp"):
        # These two run with every `make test-all`, so they leave out what they share with the rest.
        cases = {name: EQUAL[name] for name in ("two fits", "validation")}
        refused = {}
        optimizer_names = ["NAdam"] if mode == "fsdp-1" else []

    results = {name: outcome(lambda f=f: summary(f(accelerator))) for name, f in cases.items()}
    results |= {name: str(outcome(lambda f=f: f(accelerator))) for name, f in refused.items()}
    results["afterwards"] = outcome(lambda: afterwards(accelerator))
    if mode != "xla":
        results |= prepared_state.results_with(accelerator, folder, optimizer_names)
    results["mode"] = [accelerator.distributed_type.value]

    if mode.startswith("zero"):
        for name, optimizer in prepared_state.UNFREEZING.items():
            fits = partial(prepared_state.unfreezing, accelerator, optimizer)
            results[f"unfreezing {name}"] = outcome(fits)
        all_frozen = plain(accelerator=accelerator, callbacks=[callbacks.Freezer("*")])
        results["all frozen"] = str(outcome(lambda: all_frozen.fit(X, y)))
        for name, optimizer in prepared_state.OFFLOADED.items():
            results[name] = outcome(partial(offloaded, accelerator, folder / name, optimizer))
    if mode == "fsdp-1":
        flat = fsdp_accelerator(1, use_orig_params=False)
        results["flat parameters"] = str(outcome(lambda: EQUAL["plain"](flat)))
        replicated = fsdp_accelerator(1, sharding_strategy="NO_SHARD")
        results["replicated"] = outcome(lambda: prepared_state.two_fits(replicated, folder))
    if mode != "xla" and find_spec("transformers") is not None:
        results["transformers"] = outcome(lambda: resumed_gpt(mode, accelerator, folder))
    return results


def main(folder, modes):
    results = {}
    for mode in modes:
        (folder / mode).mkdir(exist_ok=True)
        results[mode] = results_in(mode, folder / mode)
    (folder / f"{launched.RANK}.pkl").write_bytes(pickle.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), os.environ["MODES"].split())
