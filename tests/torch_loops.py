"""A plain torch training loop, as the reference for `AccelerateMixin`."""

import torch
from helpers import classification, torch_net
from torch import nn

X, y = classification(n=70)


def torch_loop(batch_size=8, epochs=2, criterion=None, clip=None, skip=(), rates=None):
    module = torch_net().initialize().module_
    optimizer, criterion = (
        torch.optim.SGD(module.parameters(), 0.1),
        criterion or nn.CrossEntropyLoss(),
    )
    batches = list(zip(*(torch.tensor(each).split(batch_size) for each in (X, y)), strict=True))
    for step, (xb, yb) in enumerate(batches * epochs):
        if step not in skip:
            if rates:
                optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.zero_grad()
            criterion(module(xb), yb).backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
    return module
