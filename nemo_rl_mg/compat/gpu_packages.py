"""The packages that only a GPU can use. Megatron and `transformers` take whichever import, whatever the device."""

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_mg.compat.cache import cached_wheel
from nemo_rl_mg.errors import RunError

EXTRA = ("transformer_engine", "apex", "amp_C", "mamba_ssm", "causal_conv1d")

# Megatron can't import 0.6, and 0.5.1 refuses our Triton on an H100.
FLA_VERSION = "0.5.2"
FLA_SHA256 = "5e830c85bad3d0d34677f98ac7074d08687a3756f0f0499d95ceb96eb6920761"


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def hide(*packages: str) -> None:
    """From now on, this process takes them for missing."""
    for package in packages:
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Meanwhile it takes them for missing, unless it has imported them already."""
    fresh = [package for package in packages if package not in sys.modules]
    hide(*fresh)
    try:
        yield
    finally:
        for package in fresh:
            del sys.modules[package]


def hide_all() -> None:
    """For a process that computes on the CPU."""
    hide(*EXTRA, "fla")


def fetch_fla() -> Path:
    """flash-linear-attention's Triton kernels. They are no dependency, or `transformers` would call them on a CPU."""
    return cached_wheel("fla-core", FLA_VERSION, FLA_SHA256)


def use_fla() -> None:
    sys.path.insert(0, str(fetch_fla()))
    os.environ.setdefault("FLA_DISABLE_BACKEND_DISPATCH", "1")  # it would prefer TileLang, which needs nvcc


def import_extra() -> None:
    """Before Megatron does, which would hide an ImportError, and end on any other with no word of the cause."""
    try:
        importlib.import_module("torch")  # first: it loads NCCL, which Transformer Engine needs and can't find
        importlib.import_module("transformer_engine.pytorch")
        if is_installed("mamba_ssm") and is_installed("causal_conv1d"):
            import_mamba()
        else:
            hide("mamba_ssm", "causal_conv1d")  # each is useless without the other
    except Exception as error:
        raise RunError(
            f"The gpu extra is installed, but does not load: {error}. "
            "`nemo-rl-mg setup --gpu` mends it, and model.layer_spec=portable does without it."
        ) from error


def import_mamba() -> None:
    """mamba-ssm imports Mamba-1's compiled extension, which `setup --gpu` leaves out because nothing here calls it."""
    sys.modules.setdefault("selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    importlib.import_module("causal_conv1d")
    importlib.import_module("mamba_ssm")
