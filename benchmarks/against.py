"""Times this checkout against another one, such as that of the last release.

Each has a process of its own, which runs its own copy of the benchmarks, and the two take turns.
"""

import argparse
import multiprocessing
import statistics
import sys
from pathlib import Path

SEARCHES = {"digits-search": False, "digits-search-validating": True}


def set_up(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "benchmarks")]
    import peers

    peers.set_up("ours", "cpu")
    assert Path(sys.modules["skorch_keras_accel"].__file__).is_relative_to(checkout)


def measure(job, seed):
    """Return the seconds and the accuracy of a search, or of a workload with one of our peers."""
    import digits_search
    import peers

    if job in SEARCHES:
        digits_search.cache._programs.cache_clear()  # Each search pays for its own tracing.
        return digits_search.search("cpu", ours=True, stacked=True, validates=SEARCHES[job])
    workload, _, peer = job.partition(":")
    return peers.measure(peer or "ours", workload, "cpu", seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("jobs", nargs="+", help=f"{', '.join(SEARCHES)}, or workload[:peer]")
    parser.add_argument("--rounds", type=int, default=5, help="after one that is not counted")
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    with (
        context.Pool(1, set_up, [args.other.resolve()]) as other,
        context.Pool(1, set_up, [Path(__file__).resolve().parents[1]]) as this,
    ):
        results = {(job, pool): [] for job in args.jobs for pool in (other, this)}
        for seed in range(args.rounds + 1):
            for (job, pool), rounds in results.items():
                rounds.append(pool.apply(measure, (job, seed)))

    print(f"{'':34}{'other s':>10}{'this s':>10}{'speed-up':>10}  accuracies")
    for job in args.jobs:
        before, now = (median_round(results[job, pool][1:]) for pool in (other, this))
        times = f"{before[0]:10.4f}{now[0]:10.4f}{before[0] / now[0]:10.2f}"
        print(f"{job:34}{times}  {before[1]:.4f} {now[1]:.4f}")


def median_round(rounds):
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


if __name__ == "__main__":
    main()
