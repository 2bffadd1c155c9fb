"""Times an epoch on two processes beside a hand-written `DistributedDataParallel` loop.

It starts its own processes, with one thread each. The contenders take turns in them.
"""

import argparse
import os
import statistics
import tempfile
import time

from skorch_keras_accel import AccelerateMixin, KerasClassifier

import keras
import numpy as np
import torch
import torch.distributed as dist
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

EPOCHS = 4
#: The batch size and the rows of each workload, and the seconds that it takes to load a row.
WORKLOADS = {
    "batch 64": (64, 2048, 0),
    "batch 512": (512, 8192, 0),
    "slow dataset": (64, 1024, 2e-3),
}


class Slow(torch.utils.data.Dataset):
    def __init__(self, X, y, seconds):
        self.X, self.y, self.seconds = X, y, seconds

    def __len__(self):
        return len(self.X)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.X[index], self.y[index]


class TorchNet(AccelerateMixin, NeuralNetClassifier):
    pass


def keras_model(input_shape, n_outputs):
    hidden = [keras.layers.Dense(1024, activation="relu") for _ in range(2)]
    head = keras.layers.Dense(n_outputs, activation="softmax")
    return keras.Sequential([keras.Input(input_shape), *hidden, head])


def torch_model():
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(1024, 10))


def keras_net(X, y, dataset, batch_size):
    net = KerasClassifier(keras_model, batch_size=batch_size, max_epochs=EPOCHS, verbose=0)
    return (net.fit(dataset) if dataset else net.fit(X, y)).history[:, "dur"]


def torch_net(X, y, dataset, batch_size):
    net = TorchNet(
        torch_model,
        **{"criterion": nn.CrossEntropyLoss, "train_split": None, "iterator_train__shuffle": True},
        **{"optimizer": torch.optim.Adam, "optimizer__fused": True, "lr": 1e-3},
        **{"batch_size": batch_size, "max_epochs": EPOCHS, "verbose": 0},
    )
    return net.fit(dataset or X, y).history[:, "dur"]


def ddp_loop(X, y, dataset, batch_size):
    model, seconds = nn.parallel.DistributedDataParallel(torch_model()), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    X, y, sampler = torch.from_numpy(X), torch.from_numpy(y), DistributedSampler(X)
    for epoch in range(EPOCHS):
        start = time.perf_counter()
        sampler.set_epoch(epoch)
        if dataset:
            batches = DataLoader(dataset, batch_size // 2, sampler=sampler)
        else:
            batches = ((X[i], y[i]) for i in torch.tensor(list(sampler)).split(batch_size // 2))
        for features, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def work(rank, folder, rounds):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    contenders = {"DDP loop": ddp_loop, "Keras net": keras_net, "torch net": torch_net}
    for workload, (batch_size, rows, seconds) in WORKLOADS.items():
        X = np.random.default_rng(0).standard_normal((rows, 784), dtype="float32")
        y, found = X[:, :10].argmax(1), {name: [] for name in contenders}
        for name in [*contenders] * rounds:
            found[name] += contenders[name](X, y, seconds and Slow(X, y, seconds), batch_size)[1:]
        medians = {name: statistics.median(each) for name, each in found.items()}
        cells = (f"{k} {v:.3f} s ({v / medians['DDP loop']:.2f})" for k, v in medians.items())
        if not rank:
            print(f"{workload:14}", *cells, sep="   ", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    os.environ.update(ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder, parser.parse_args().rounds), nprocs=2)


if __name__ == "__main__":
    main()
