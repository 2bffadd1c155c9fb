"""Times each workload beside its peers, interleaved, with a process of its own for each peer."""

import argparse
import json
import multiprocessing
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

from peers import PEERS, measure, set_up
from workloads import WORKLOADS


class Process:
    """The process of one peer, which is replaced if it overruns."""

    def __init__(self, name, device):
        self.name, self.device, self.pool = name, device, None

    def measure(self, workload, seed, limit):
        if self.pool is None:
            self.pool = multiprocessing.get_context("spawn").Pool(1)
            self.pool.apply(set_up, (self.name, self.device))
        result = self.pool.apply_async(measure, (self.name, workload, self.device, seed))
        try:
            return result.get(limit)
        except multiprocessing.TimeoutError:
            self.close()
            raise TimeoutError(f"it was stopped after {limit:g} s") from None

    def close(self):
        if self.pool is not None:
            self.pool.terminate()
            self.pool.join()
            self.pool = None


def compare(processes, workload, rounds, limit):
    """Return each peer's seconds and accuracy, round by round."""
    found = {name: [] for name in processes}
    for seed in range(rounds):
        for name in list(found):
            is_needed = name in ("keras", "ours", "ours-compile")
            try:
                result = processes[name].measure(workload, seed, None if is_needed else limit)
            except Exception as error:
                if is_needed:
                    raise
                print(f"\n{workload}, {name}: {type(error).__name__}: {error}"[:200])
                result = None
            if result is None:
                del found[name]
            else:
                found[name].append(result)
    return found


def summarize(results):
    (first, *later), accuracies = zip(*results, strict=True)
    return {
        "later": statistics.median(later),
        "first": first,
        "accuracy": statistics.mean(accuracies),
    }


def report(workload, rows):
    print(f"\n{workload:22}   later s  speed-up   first s  speed-up  accuracy")
    for name, row in rows.items():
        times = (f"{row[k]:10.3f}{rows['keras'][k] / row[k]:10.1f}" for k in ("later", "first"))
        print(f"{name:22}{''.join(times)}{row['accuracy']:10.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", default="cpu", help="as torch names it, such as cuda")
    parser.add_argument("--rounds", type=int, default=3, help="the first is reported apart")
    parser.add_argument("--limit", type=float, default=40, help="seconds that a peer's call gets")
    parser.add_argument("--json", type=Path, help="where to write the figures, for chart.py")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    with ExitStack() as stack:
        processes, table = {}, {}
        for name in dict.fromkeys(["keras", *args.peers]):
            if PEERS[name].is_installed:
                processes[name] = stack.enter_context(closing(Process(name, args.device)))
            else:
                print(f'{name} is left out. Install it with pip install ".[peers]".')
        for workload in args.workloads:
            found = compare(processes, workload, args.rounds, args.limit)
            table[workload] = {name: summarize(results) for name, results in found.items()}
            report(workload, table[workload])
            if args.json is not None:
                args.json.parent.mkdir(parents=True, exist_ok=True)
                args.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
