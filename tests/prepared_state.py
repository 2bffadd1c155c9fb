"""Ways to break off a fit after the first of its two epochs, and the torch loop that they equal.

`prepared.py` runs them in each mode that shards the optimizer's state.
"""

import pickle
import warnings
from functools import partial

from skorch_keras_accel.callbacks import ResumeCheckpoint

import numpy as np
import pytest
import torch
from helpers import On, TorchNet, torch_net
from launched import outcome
from skorch.callbacks import LRScheduler
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

BATCH_SIZE = 8
RATE = 0.01
TOKENS = np.random.default_rng(0).integers(0, 7, (24, 4))
NEXT_TOKEN = TOKENS.sum(axis=1) % 7

OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9),
    "AdamW": partial(optim.AdamW, amsgrad=True),
    "NAdam": optim.NAdam,  # It has a second counter.
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1),  # It has a state before its first step.
}
#: DeepSpeed's Adam equals only the first two.
OFFLOADED = {
    "offloaded Adam": optim.Adam,
    "offloaded AdamW": optim.AdamW,
    "offloaded AMSGrad": OPTIMIZERS["AdamW"],
    "offloaded SGD": OPTIMIZERS["SGD"],
}
#: The gradient of the bias of attention's keys is a rounding error, which a small `eps` magnifies.
ADAM_FOR_GPT = partial(optim.Adam, eps=1e-4)


class Tied(nn.Module):
    """Has a weight in two layers, a frozen one, and sizes that two processes cannot halve."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)
        self.hidden = nn.Linear(7, 7)
        self.head = nn.Linear(7, 7, bias=False)
        self.head.weight = self.table.weight
        self.norm = nn.LayerNorm(7)
        self.norm.weight.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.table(tokens).mean(dim=1))))


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 7, "n_positions": 4, "n_embd": 8, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    assert model.lm_head.weight is model.transformer.wte.weight
    return model


def last_logits(output):
    logits = getattr(output, "logits", output)
    return logits[:, -1] if logits.dim() == 3 else logits


class NextTokenNet(TorchNet):
    def infer(self, x):
        return last_logits(super().infer(x))


def built(build):
    torch.manual_seed(0)
    return build()


def training_state(module, optimizer):
    state = {}
    for name, weight in module.named_parameters():
        if weight.requires_grad:
            state[name] = dict(optimizer.state[weight])
    return {"weights": module.state_dict(), "state": state}


def torch_epoch(module, optimizer, after_step=lambda: None):
    inputs = torch.as_tensor(TOKENS).split(BATCH_SIZE)
    targets = torch.as_tensor(NEXT_TOKEN).split(BATCH_SIZE)
    for tokens, target in zip(inputs, targets, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(last_logits(module(tokens)), target).backward()
        optimizer.step()
        after_step()


def torch_loop(make_optimizer=optim.Adam, build=Tied):
    module = built(build)
    optimizer = make_optimizer(module.parameters(), lr=RATE)
    for _ in range(2):
        torch_epoch(module, optimizer)
    return training_state(module, optimizer)


def new_net(accelerator, build=Tied, **params):
    defaults = {"optimizer": optim.Adam, "lr": RATE, "batch_size": BATCH_SIZE, "max_epochs": 1}
    defaults |= {"accelerator": accelerator, "gradient_accumulation_steps": 1}
    return torch_net(NextTokenNet, built(build), **(defaults | params))


def first_epoch(accelerator, **params):
    return new_net(accelerator, **params).fit(TOKENS, NEXT_TOKEN)


def second_epoch(net):
    net.partial_fit(TOKENS, NEXT_TOKEN)
    return training_state(net.module_, net.optimizer_)


def two_fits(accelerator, folder, **params):
    return second_epoch(first_epoch(accelerator, **params))


def saved(accelerator, folder):
    path = folder / "state.safetensors"
    first_epoch(accelerator).save_state(path)
    torch.distributed.barrier()
    return second_epoch(new_net(accelerator).load_state(path))


def resumed(accelerator, folder, **params):
    epochs = []

    def fail_once(net, **_):
        epochs.append(len(net.history))
        if epochs == [1, 2]:
            raise OSError("power cut")

    def fit():
        callbacks = [On("on_epoch_end", fail_once), ResumeCheckpoint(folder / "checkpoints")]
        return first_epoch(accelerator, max_epochs=2, callbacks=callbacks, **params)

    with pytest.raises(OSError, match="power cut"):
        fit()
    net = fit()
    assert epochs == [1, 2, 2]
    return training_state(net.module_, net.optimizer_)


WAYS = {way.__name__: way for way in (two_fits, saved, resumed)}


def share(accelerator):
    """Return the part of all weights that the prepared optimizer has in this process."""
    sizes = []

    def measure(optimizer, *_):
        if optimizer is not net.optimizer_:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            shards = [param.to_local() if hasattr(param, "to_local") else param for param in params]
            sizes.append(sum(shard.numel() for shard in shards))

    net = new_net(accelerator)
    with register_optimizer_step_pre_hook(measure):
        net.fit(TOKENS, NEXT_TOKEN)
    return max(sizes) / sum(param.numel() for param in net.module_.parameters())


class RowwiseAdagrad(optim.Optimizer):
    """Keeps one number for each row of a weight, which a flat shard has no place for."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                squares = weight.grad.square()
                if weight.dim() == 2:
                    squares = squares.sum(dim=1, keepdim=True)
                state = self.state[weight]
                state["sum"] = state.get("sum", 1.0) + squares
                weight.sub_(group["lr"] * weight.grad / state["sum"].sqrt())


def own_optimizer(accelerator, folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = two_fits(accelerator, folder, optimizer=RowwiseAdagrad)
    return found | {"warnings": sum("starts anew" in str(warning.message) for warning in caught)}


#: The layers that are frozen in each of some epochs, every one of which is a fit of its own.
FROZEN_BY_EPOCH = [("hidden", "norm"), ("table",), ()]
UNFREEZING = {
    "Adam": optim.Adam,
    # With dampening, a first update differs from one that starts with a momentum of zero.
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "Adagrad": OPTIMIZERS["Adagrad"],  # ZeRO builds it anew, with a single group.
}


def freeze_only(module, layers):
    module.requires_grad_(True)
    for layer in layers:
        getattr(module, layer).requires_grad_(False)


def unfreezing(accelerator, make_optimizer):
    """The first parameter group is wholly frozen in the first fit, and the second one in part."""
    net = new_net(
        accelerator,
        optimizer=make_optimizer,
        optimizer__param_groups=[("hidden.*", {"lr": 3 * RATE})],
        callbacks=[LRScheduler("ExponentialLR", gamma=0.9, step_every="batch")],
    ).initialize()
    for layers in FROZEN_BY_EPOCH:
        freeze_only(net.module_, layers)
        net.partial_fit(TOKENS, NEXT_TOKEN)
    return training_state(net.module_, net.optimizer_)


def unfreezing_torch_loop(make_optimizer):
    module = built(Tied)
    first_group = {"params": module.hidden.parameters(), "lr": 3 * RATE}
    second_group = {"params": [module.table.weight, *module.norm.parameters()]}
    optimizer = make_optimizer([first_group, second_group], lr=RATE)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    for layers in FROZEN_BY_EPOCH:
        freeze_only(module, layers)
        torch_epoch(module, optimizer, after_step=scheduler.step)
    return training_state(module, optimizer)


def results_with(accelerator, folder, optimizer_names):
    cases = {name: partial(way, accelerator, folder) for name, way in WAYS.items()}
    for name in optimizer_names:
        cases[name] = partial(two_fits, accelerator, folder, optimizer=OPTIMIZERS[name])
    cases["own optimizer"] = partial(own_optimizer, accelerator, folder)
    cases["share"] = partial(share, accelerator)
    cases["pickled"] = lambda: pickle.dumps(first_epoch(accelerator))
    return {name: outcome(case) for name, case in cases.items()}
