"""Megatron-Bridge, fetched on first use because pip can't install it beside vLLM (see 3rdparty/README.md)."""

import builtins
import importlib.machinery
import runpy
import sys
import types
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

from nemo_rl_mg.compat.cache import cached_wheel
from nemo_rl_mg.compat.gpu_packages import is_installed
from nemo_rl_mg.errors import RunError

VERSION = "0.8.0"
SHA256 = "bebecae05d38b6de584427acaaf01bdbbab16ae48604881953dcc11b490b5960"

# These two import Transformer Engine without a guard, and `import megatron.bridge` imports them.
UNGUARDED = ("megatron.bridge.peft.lora_layers", "megatron.bridge.models.muse_glimmer.modeling_muse_glimmer")


def fetch() -> Path | None:
    """The folder in the cache that holds the bridge, or None if the environment has its own."""
    try:
        installed = version("megatron-bridge")
    except PackageNotFoundError:
        return cached_wheel("megatron-bridge", VERSION, SHA256)
    release, _, _ = installed.partition("+")
    if release != VERSION:
        raise RunError(f"megatron-bridge {installed} is installed, but {VERSION} is needed. Replace or uninstall it.")
    return None


def load() -> None:
    """Import `megatron.bridge`."""
    folder = fetch()
    if folder is not None:
        sys.path.append(str(folder))
    if is_installed("transformer_engine"):
        importlib.import_module("megatron.bridge")
        return

    import megatron.core.extensions.transformer_engine as extensions

    # Megatron leaves a mock under this name, and the bridge derives classes from it.
    extensions.TEDotProductAttention = type("TEDotProductAttention", (), {})
    finder = _StandInFinder()
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module("megatron.bridge")
    finally:
        sys.meta_path.remove(finder)
    from megatron.bridge.peft import utils

    utils.HAVE_TE = False  # it takes the mocks for real


@cache
def quantization_utils() -> Any:
    """That module alone. It needs only torch, where its package would bring Megatron into an engine's process."""
    folder = fetch() or Path(str(distribution("megatron-bridge").locate_file("")))
    file = folder / "megatron/bridge/models/conversion/quantization_utils.py"
    return types.SimpleNamespace(**runpy.run_path(str(file)))


class _Absent(type):
    """A class that stands for anything in a missing package: its attributes are such classes too."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (), {})


class _StandInFinder:
    """Shows a stand-in for Transformer Engine to the unguarded modules alone, so that all others see it missing."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in UNGUARDED:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = _StandInLoader(name, str(spec.origin))
        return spec


class _StandInLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        # The module gets its own `__import__`, so nothing of the stand-in goes into `sys.modules`.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_with_stand_in}
        super().exec_module(module)


def _import_with_stand_in(name: str, *args: Any) -> object:
    if name.startswith("transformer_engine"):
        return _Absent(name, (), {})
    return __import__(name, *args)
