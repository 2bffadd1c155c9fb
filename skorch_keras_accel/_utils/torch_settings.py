"""Carries torch's global settings that change results from one process to another."""

from contextlib import suppress

import torch

from .types import Params

#: Attributes under `torch.backends`. They are set in this order, in which the older TF32 flag and
#: the general settings come before the specific ones.
FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)


def torch_settings() -> Params:
    """Return the settings of this process.

    Torch refuses to report its older TF32 settings once the newer ones were used. Settings that it
    refuses to report are left out.
    """
    settings: Params = {
        "dtype": torch.get_default_dtype(),
        "flags": _readable_flags(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    with suppress(RuntimeError):
        settings["matmul"] = torch.get_float32_matmul_precision()
    return settings


def adopt_torch_settings(settings: Params) -> None:
    """Apply the result of `torch_settings` to this process."""
    torch.set_default_dtype(settings["dtype"])
    torch.use_deterministic_algorithms(settings["deterministic"])
    if "matmul" in settings:
        torch.set_float32_matmul_precision(settings["matmul"])

    for path, value in settings["flags"].items():
        # Setting one flag can change others, so the flags are read anew each time.
        if _readable_flags().get(path) != value:
            owner, name = _owner_and_name(path)
            setattr(owner, name, value)


def _readable_flags() -> Params:
    flags = {}
    for path in FLAGS:
        with suppress(RuntimeError):
            owner, name = _owner_and_name(path)
            flags[path] = getattr(owner, name)
    return flags


def _owner_and_name(path: str) -> tuple[object, str]:
    *parents, name = path.split(".")
    owner = torch.backends
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, name
