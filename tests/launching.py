"""Runs a script under a real launcher, and compares what its processes found."""

import pickle
import socket
import subprocess
import sys

import pytest
from helpers import assert_same_weights, environment

#: The launcher for each number of processes. The first two start each worker as a new interpreter.
LAUNCHERS = {
    2: "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
    3: "accelerate.commands.launch --multi_gpu --num_processes 3 --main_process_ip 127.0.0.1 "
    "--main_process_port",
    4: "forking_torchrun --nproc-per-node 4 --master-addr 127.0.0.1 --master-port",
}
#: A launcher's store listens on all interfaces, so where possible it gets no other than loopback.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def isolation():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return ISOLATED


def launch(script, count, folder, **further):
    """Return the directory of a launch, and the results of each of its processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", *LAUNCHERS[count].split(), str(port)]
    variables = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [*isolation(), *launcher, script.__file__, folder],
        env=environment(**variables | further),
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            errors = process.communicate(timeout=500)[1]
        finally:
            process.terminate()  # The launcher then ends its workers.
    assert process.returncode == 0, errors
    return folder, [pickle.loads((folder / f"{rank}.pkl").read_bytes()) for rank in range(count)]


def results(run, name):
    found = [each[name] for each in run[1]]
    for each in found:
        assert not isinstance(each, str), each
    return found


def agreed(run, name):
    first, *others = results(run, name)
    for other in others:
        assert_same_weights(other["weights"], first["weights"])
        assert other["history"] == first["history"]
    return first


def assert_same_history(ours, theirs, tolerance):
    for row, expected in zip(ours, theirs, strict=True):
        assert row.keys() == expected.keys()
        for key in row.keys() - {"dur", "batches"}:
            assert row[key] == pytest.approx(expected[key], abs=tolerance, rel=tolerance), key
        for batch, other in zip(row["batches"], expected["batches"], strict=True):
            assert batch == pytest.approx(other, abs=tolerance, rel=tolerance)
