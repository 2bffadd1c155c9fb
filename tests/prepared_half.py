"""Fits under DeepSpeed in bf16, whose updates are too small to show in a bf16 weight.

Run as a script with a directory, into which each process pickles what came of every case.
"""

import os
import pickle
import sys
from pathlib import Path

import launched
import torch
from accelerate import Accelerator
from helpers import TorchMLP, weights
from launched import X, outcome, y


class PartlyFrozen(TorchMLP):
    def __init__(self):
        super().__init__(hidden=7)  # No weight of the last layer divides evenly into two shards.
        self.first.bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(1 / 3))

    def forward(self, x):
        return super().forward(x + 0 * self.scale)


CASES = {
    "torch": lambda **params: launched.plain(module=PartlyFrozen, **params),
    "keras": launched.net,
}


def trained(name, accelerator, lr=1e-5):
    params = {"optimizer": torch.optim.SGD, "lr": lr, "gradient_accumulation_steps": 1}
    net = CASES[name](accelerator=accelerator, optimizer__momentum=0.9, **params)
    net.fit(X, y).partial_fit(X, y)
    buffers = [buffer.item() for buffer in net.module_.buffers()]
    return {"weights": weights(net), "buffers": buffers}


def main(folder, stage):
    from accelerate import DeepSpeedPlugin

    config = {"zero_optimization": {"stage": stage}}
    config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 1}
    accelerator = Accelerator(mixed_precision="bf16", deepspeed_plugin=DeepSpeedPlugin(config))
    results = {name: outcome(lambda name=name: trained(name, accelerator)) for name in CASES}
    (folder / f"{launched.RANK}.pkl").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["STAGE"]))
