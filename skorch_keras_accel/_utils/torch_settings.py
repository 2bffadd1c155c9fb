"""Carries torch's global settings that change results from one process to another."""

from contextlib import suppress
from functools import reduce

import torch

from .types import Params

_PRECISIONS = ["", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn."]
_PRECISIONS += ["mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."]
#: Attributes under `torch.backends`. The older TF32 flag and general settings come first.
FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    *(prefix + "fp32_precision" for prefix in _PRECISIONS),
)


def torch_settings() -> Params:
    """Return the settings. Torch refuses to tell its older TF32 ones after the newer were used."""
    found: Params = {"dtype": torch.get_default_dtype(), "flags": {}}
    found["deterministic"] = torch.are_deterministic_algorithms_enabled()
    with suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    for path in FLAGS:
        with suppress(RuntimeError):
            found["flags"][path] = getattr(*_place(path))
    return found


def adopt_torch_settings(settings: Params) -> None:
    torch.set_default_dtype(settings["dtype"])
    torch.use_deterministic_algorithms(settings["deterministic"])
    if "matmul" in settings:
        torch.set_float32_matmul_precision(settings["matmul"])
    for path, value in settings["flags"].items():
        if torch_settings()["flags"].get(path) != value:
            setattr(*_place(path), value)


def _place(path: str) -> tuple[object, str]:
    *owners, name = path.split(".")
    return reduce(getattr, owners, torch.backends), name
