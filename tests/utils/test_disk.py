"""Tensors that are mapped from temporary files, and the folder that holds those."""

import errno
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from skorch_keras_accel._keras.disk_weights import VariablesToDisk
from skorch_keras_accel._utils import disk, disk_folder

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

SHAPE = (1024, 1030)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.bool]


def large(seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 100, SHAPE, generator=generator).to(dtype)


@given(st.sampled_from(DTYPES), st.booleans(), st.integers(0, 100))
def test_a_stored_tensor_has_the_values_and_type_of_the_original(dtype, is_transposed, seed):
    tensor = large(seed, dtype).T if is_transposed else large(seed, dtype)
    stored = disk.store(tensor)
    assert disk.is_on_disk(stored)
    assert not disk.is_on_disk(tensor)
    assert stored.dtype == dtype
    assert torch.equal(stored, tensor)


def test_copies_share_a_file_and_yet_change_apart():
    first = disk.store(large())
    second = disk.copy(first)
    assert disk.path_of(first).samefile(disk.path_of(second))

    first[0, 0] = -1
    third = disk.copy(first)
    assert torch.equal(second, large())
    assert first[0, 0] == third[0, 0] == -1


def test_a_view_is_stored_with_its_own_values():
    stored = disk.store(large())
    assert torch.equal(disk.store(stored[512:]), large()[512:])
    assert torch.equal(disk.store(stored.T), large().T)


def test_an_assignment_stays_on_disk_and_leaves_copies_alone():
    target = torch.nn.Parameter(disk.store(large()))
    copy = disk.copy(target)
    disk.assign(target, large(seed=1).double())
    assert disk.is_on_disk(target)
    assert torch.equal(target, large(seed=1))
    assert torch.equal(copy, large())


def test_a_file_goes_with_the_last_view_of_its_tensor():
    stored = disk.store(large())
    path = disk.path_of(stored)
    row = stored[3].numpy()
    del stored
    gc.collect()
    assert path.exists()
    del row
    assert not path.exists()


def test_a_tensor_outlives_a_cleaning_of_the_temporary_directory():
    stored = disk.store(large())
    disk_folder.remove_own()
    assert torch.equal(disk.copy(stored), large())


def test_a_full_disk_is_named_and_leaves_no_file(monkeypatch):
    def fill(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = set(disk_folder.own_folder().iterdir())
    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        disk.store(large())
    assert set(disk_folder.own_folder().iterdir()) <= before


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="This system has no folder in RAM.")
def test_a_temporary_directory_in_ram_is_passed_over(monkeypatch, tmp_path):
    if disk_folder.is_in_memory(tmp_path):
        pytest.skip("The tests' own folder is in RAM.")
    monkeypatch.setattr(disk_folder, "FOR_LARGE_FILES", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert disk_folder.temporary_directory() == tmp_path


def test_only_the_folders_of_ended_processes_are_swept(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_folder, "temporary_directory", lambda: tmp_path)
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        ended.wait(timeout=60)
    abandoned = tmp_path / f"{disk_folder._prefix()}{ended.pid}-a"
    in_use = tmp_path / f"{disk_folder._prefix()}{os.getpid()}-b"
    unrelated = tmp_path / f"other-{ended.pid}-c"
    for folder in (abandoned, in_use, unrelated):
        folder.mkdir()

    disk_folder.remove_abandoned()
    assert set(tmp_path.iterdir()) == {in_use, unrelated}


def test_an_existing_weight_is_not_taken_for_a_new_variable():
    weight = torch.nn.Parameter(large())
    with VariablesToDisk(is_blank=True):
        weight.detach()
        weight.to("cpu")
    assert torch.equal(weight, large())
    assert not disk.is_on_disk(weight)
