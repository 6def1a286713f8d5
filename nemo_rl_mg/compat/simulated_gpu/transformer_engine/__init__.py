"""Transformer Engine's own Python, over a stand-in for its compiled extension."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nemo_rl_mg.compat.cache import cached_wheel
from nemo_rl_mg.compat.gpu_packages import hidden
from nemo_rl_mg.compat.simulated_gpu.imports import around_import, instead_of

VERSION = "2.21.0"
SHA256 = "54dae3468629157688456d536dff071cbd978e59bd80ef39b1c7813469c06470"

ENVIRONMENT = {
    "NVTE_PROJECT_BUILDING": "1",  # it then loads no shared library
    "NVTE_MASKED_SOFTMAX_FUSION": "0",
    "NVTE_TORCH_COMPILE": "0",
}


def fetch() -> Path:
    """The wheel that has its Python alone."""
    return cached_wheel("transformer-engine", VERSION, SHA256)


@contextmanager
def installed() -> Iterator[None]:
    """In the place of a real one, if there is that. mamba-ssm has no stand-in, so it counts as missing."""
    sys.path.insert(0, folder := str(fetch()))
    try:
        with patch.dict(os.environ, ENVIRONMENT), hidden("apex", "amp_C", "mamba_ssm", "causal_conv1d"):
            yield
    finally:
        sys.path.remove(folder)


def hooks() -> list[Any]:
    from nemo_rl_mg.compat.simulated_gpu.transformer_engine import extension, permutation

    return [
        around_import("transformer_engine.common", _without_libraries),
        instead_of("transformer_engine_torch", extension.contents),
        instead_of("transformer_engine.pytorch.triton.permutation", permutation.contents),
        instead_of("transformer_engine.pytorch.onnx_extensions", lambda: {"__getattr__": extension.missing}),
    ]


@contextmanager
def _without_libraries() -> Iterator[None]:
    yield
    vars(sys.modules["transformer_engine.common"])["load_framework_extension"] = lambda framework: None
