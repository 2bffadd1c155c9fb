"""Runs `long_run` in child processes, and kills each but the last with SIGKILL.

The children are forked from this process, which has imported everything but trained nothing, so
twenty restarts cost one import. Prints how many were killed and how many of those in mid-write.
"""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

import long_run
import torch

KILLS = 20


def train(kind, directory, seed):
    """Train, and arrange to die at a moment that the seed chooses."""
    if seed is not None:
        rng, fsync = random.Random(seed), os.fsync
        in_write, writes_left, fraction = seed % 3 == 0, rng.randint(1, 2), rng.random()

        def fsync_or_die(descriptor):
            nonlocal writes_left
            writes_left -= 1
            if writes_left == 0 and in_write:  # As if only a part had been written.
                os.ftruncate(descriptor, int(os.fstat(descriptor).st_size * fraction))
                die()
            elif writes_left == 0:  # Counted in calls, so that no machine is too fast for it.
                calls = itertools.count(-int(20_000 * fraction**2))
                sys.setprofile(lambda *_: next(calls) or die())
            fsync(descriptor)

        os.fsync = fsync_or_die
    net = long_run.make(kind, directory / "checkpoints").fit(long_run.X, long_run.y)
    net.save_state(directory / "final.safetensors")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main(kind, directory):
    torch.set_num_threads(1)
    killed = in_write = 0
    for seed in [*range(KILLS), None]:
        if (child := os.fork()) == 0:
            train(kind, directory, seed)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != (0 if seed is None else -signal.SIGKILL):
            sys.exit(f"run {seed} ended with {code}")
        killed += code != 0
        in_write += any(directory.glob("checkpoints/*.tmp"))
    print(killed, in_write)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
