"""How processes spread over GPUs. Each claim stands for a process, which ends as it is dropped."""

import tempfile

from skorch_keras_accel._utils.gpu_claim import GpuClaim

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def indices(claims):
    return [claim.index for claim in claims]


def test_processes_take_the_gpus_in_turn():
    assert indices([GpuClaim("pool", 3) for _ in range(7)]) == [0, 1, 2, 0, 1, 2, 0]


def test_a_new_process_gets_the_gpu_of_the_one_that_it_replaces():
    claims = [GpuClaim("pool", 4) for _ in range(4)]
    del claims[2]
    assert GpuClaim("pool", 4).index == 2


def test_a_process_with_its_own_list_of_gpus_takes_the_first(monkeypatch):
    claims = []
    for visible in ("0,1,2", "1,2,0", "2,0,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        claims += [GpuClaim("one cluster", 3), GpuClaim("another", 3)]
    assert indices(claims) == [0] * 6


def test_processes_that_are_spread_evenly_stay_where_they_are():
    claims = [GpuClaim("pool", 2) for _ in range(4)]
    del claims[:2]
    for claim in reversed(claims):
        claim.rebalance()
    assert indices(claims) == [0, 1]


@given(n_gpus=st.integers(2, 4), n_processes=st.integers(4, 12), random=st.randoms())
def test_the_processes_that_remain_spread_evenly(n_gpus, n_processes, random):
    claims = [GpuClaim("pool", n_gpus) for _ in range(n_processes)]
    claims = random.sample(claims, n_processes // 2)
    for _ in claims:  # Each process makes several fits.
        for claim in claims:
            claim.rebalance()
    counts = np.bincount(indices(claims), minlength=n_gpus)
    assert counts.max() - counts.min() <= 1
