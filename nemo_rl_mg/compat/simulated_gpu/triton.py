"""Triton's kernels run in its interpreter, which would take a tensor from anywhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nemo_rl_mg.compat.simulated_gpu import device
from nemo_rl_mg.compat.simulated_gpu.imports import around_import
from nemo_rl_mg.compat.simulated_gpu.memory import require_gpu

INTERPRETER = "triton.runtime.interpreter"


def hooks() -> list[Any]:
    return [around_import(INTERPRETER, _checking_launches)]


@contextmanager
def _checking_launches() -> Iterator[None]:
    yield
    executor = sys.modules[INTERPRETER].GridExecutor
    real_launch = executor.__call__

    def launch(self: Any, *arguments: Any, **options: Any) -> None:
        require_gpu(f"the Triton kernel {self.fn.__name__}", [*arguments, *options.values()])
        with device.absent():
            real_launch(self, *arguments, **options)

    executor.__call__ = launch
