"""Times each workload beside its peers, interleaved, with a process of its own for each peer."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from peers import PEERS, measure, set_up
from workloads import WORKLOADS


def compare(pools, workload, device, rounds):
    """Return each peer's seconds and accuracy, round by round."""
    found = {name: [] for name in pools}
    for seed in range(rounds):
        for name in list(found):
            try:
                result = pools[name].submit(measure, name, workload, device, seed).result()
            except Exception as error:
                if name.startswith("ours") or name == "keras":
                    raise
                print(f"{workload}: {name} failed with {type(error).__name__}: {error}"[:200])
                result = None
            if result is None:
                del found[name]
            else:
                found[name].append(result)
    return found


def report(workload, found):
    def times(name):
        first, *later = (seconds for seconds, _ in found[name])
        return statistics.median(later), first

    print(
        f"\n{workload:14}{'later s':>10}{'speed-up':>10}{'first s':>10}{'speed-up':>10}  accuracy"
    )
    for name, results in found.items():
        pairs = zip(times(name), times("keras"), strict=True)
        columns = "".join(f"{own:10.3f}{reference / own:10.1f}" for own, reference in pairs)
        print(f"{name:14}{columns}{statistics.mean(each for _, each in results):10.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", default="cpu", help="as torch names it, such as cuda")
    parser.add_argument("--rounds", type=int, default=4, help="the first is reported apart")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    with ExitStack() as stack:
        pools, context = {}, multiprocessing.get_context("spawn")
        for name in dict.fromkeys(["keras", *args.peers]):
            if PEERS[name].is_installed:
                pools[name] = stack.enter_context(ProcessPoolExecutor(1, context))
            else:
                print(f'{name} is left out. Install it with pip install ".[peers]".')
        for started in [pool.submit(set_up, name, args.device) for name, pool in pools.items()]:
            started.result()
        for workload in args.workloads:
            report(workload, compare(pools, workload, args.device, args.rounds))


if __name__ == "__main__":
    main()
