"""A pytest plugin that adds a pretend accelerator, so that device code runs without a GPU.

It is torch's PrivateUse1 device, with real values in host memory. It needs Linux and g++. There is
no way to take it out of a process again, so `make test-device` gives these tests their own.

It models two devices, of which each thread has a current one, the rule that tensors of two devices
may not mix, the refusal of `.numpy()`, a random generator for each device, a backward pass on
another thread, CUDA's autocast, CUDA's assertion in the binary cross-entropy, and how cuDNN's LSTM
looks at its weights. It counts transfers, reads and allocations.

It does not model speed, asynchrony, a GPU's rounding, running out of memory, collectives, sparse
tensors, CUDA graphs or inductor.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

NAME = "pretend"
#: As in backend.cpp.
N_DEVICES = 2
SOURCE = Path(__file__).with_name("backend.cpp")
#: In the order of `Counter` in backend.cpp. A read is `.item()`, or an operator such as `nonzero`.
COUNTERS = ("to_host", "to_device", "reads")


@contextmanager
def traffic():
    """Yield a dict that has the counts of the block once that has ended."""
    read, counts = backend().pretend_count, {}
    before = list(map(read, range(len(COUNTERS))))
    yield counts
    counts.update({name: read(i) - before[i] for i, name in enumerate(COUNTERS)})


def allocations(index):
    """Return how often this process has allocated memory on a device."""
    return backend().pretend_allocations(index)


@cache
def backend():
    library = ctypes.CDLL(str(compiled()))
    library.pretend_count.restype = ctypes.c_int64
    library.pretend_allocations.restype = ctypes.c_int64
    library.pretend_register()
    return library


def compiled():
    """Return the shared library, which is built once for each source and installation of torch."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {home}".encode())
    library = Path(__file__).parents[2] / "build" / f"pretend-{key.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            draft = Path(scratch, library.name)
            options = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{home}/include"]
            links = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
            subprocess.run(["g++", *options, SOURCE, "-o", draft, *links], check=True)
            draft.replace(library)
    return library


def device_module():
    """Return `torch.pretend`: the part of `torch.cuda` that torch asks of every device."""
    generators = [torch.ops.pretend.default_generator(index) for index in range(N_DEVICES)]

    def generator_of(device):
        index = device if isinstance(device, int) else torch.device(device).index
        return generators[torch.accelerator.current_device_index() if index is None else index]

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    def set_rng_state_all(states):
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    module = ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=torch.Stream,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: N_DEVICES,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=nullcontext,
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_bf16_supported=lambda: True,
        manual_seed_all=manual_seed_all,
        get_rng_state=lambda device=NAME: generator_of(device).get_state(),
        set_rng_state=lambda state, device=NAME: generator_of(device).set_state(state),
        get_rng_state_all=lambda: [generator.get_state() for generator in generators],
        set_rng_state_all=set_rng_state_all,
    )
    return module


def lstm(x, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    """One plain layer. Like cuDNN's, it first looks whether its weights lie in one storage."""
    assert (has_biases, layers, bidirectional) == (True, 1, False)
    assert x.new_empty(0).set_(weights[0].untyped_storage()).shape[0] >= weights[0].numel()
    (hidden,), (cell,), outputs = *states, []
    for step in x.unbind(int(batch_first)):
        gates = step @ weights[0].T + hidden @ weights[1].T + weights[2] + weights[3]
        write, keep, new, show = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return torch.stack(outputs, int(batch_first)), hidden[None], cell[None]


backend()
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, device_module())
torch.utils.generate_methods_for_privateuse1_backend()
OPERATORS = torch.library.Library("aten", "IMPL")
OPERATORS.impl("lstm.input", lstm, "AutogradPrivateUse1")
# Keras and accelerate choose a GPU unasked. This makes them choose the pretend device likewise.
os.environ.update(KERAS_TORCH_DEVICE=NAME, ACCELERATE_TORCH_DEVICE=NAME)
