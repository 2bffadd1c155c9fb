"""The peak memory of a process and of all that it starts, watched from outside. Linux only."""

import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

INTERVAL = 0.005


def held_megabytes(pid="self"):
    """Return a process's anonymous and shared memory: what the system cannot drop at will."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) * 1024 / 1e6


def own_peak(function, *args):
    """Call a function, and return this process's peak in MB during the call."""
    peak = held_megabytes()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function, *args)
        while not future.done():
            peak = max(peak, held_megabytes())
            time.sleep(INTERVAL)
        future.result()
    return peak


def watched(function, *args):
    """Call a function in a new process. Return its result, and the peak of each process in MB.

    The first peak is that of the new process, and the others are those of its descendants.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        root = psutil.Process(pool.submit(os.getpid).result())
        peaks = {root.pid: 0.0}
        future = pool.submit(function, *args)
        last_search = 0.0
        while not future.done():
            if time.monotonic() - last_search > 0.2:
                last_search = time.monotonic()
                for child in root.children(recursive=True):
                    peaks.setdefault(child.pid, 0.0)
            for pid in peaks:
                with suppress(OSError):  # The process has ended.
                    peaks[pid] = max(peaks[pid], held_megabytes(pid))
            time.sleep(INTERVAL)
        return future.result(), list(peaks.values())
