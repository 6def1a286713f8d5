"""Where the trainer runs. Megatron changes a process for good, and `transformers` must judge in one without it.

A server for each device imports Megatron once, and forks for each call. Nothing here imports torch before it has to:
the simulated GPU sets torch's variables first.
"""

import importlib
import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl_mg.compat import simulated_gpu
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.processes import die_with_parent


class NotSimulated(RunError):
    """The simulated GPU lacks something that a real one has."""


def with_megatron[Result](layer_spec: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Portable layers get the CPU, and Transformer Engine's a simulated GPU. Tensors must come back in files."""
    return start_server(layer_spec).submit(_in_fork, function, *arguments).result()


@cache
def start_server(layer_spec: str) -> ProcessPoolExecutor:
    """Unless it runs already. It ends with this process."""
    server = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start_quietly)
    server.submit(_call, _import_megatron, layer_spec).result()
    return server


def _start_quietly() -> None:
    die_with_parent()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _import_megatron(layer_spec: str) -> None:
    # One thread, since a pool of them does not survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    if layer_spec != "portable":
        simulated_gpu.install(gpus=1)
    from nemo_rl_mg.models import runtime

    runtime.prepare("cpu" if layer_spec == "portable" else "cuda", layer_spec)
    importlib.import_module("nemo_rl_mg.policy.worker")


def _in_fork[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=die_with_parent) as fork:
        try:
            return fork.submit(_call, function, *arguments).result()
        except BrokenProcessPool:
            raise RunError("the worker's process crashed, or was killed.") from None


def _call[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Raises only `RunError`, since an upstream's own kind would make the caller import that upstream."""
    try:
        return function(*arguments)
    except Exception as error:
        if gap := _gap_in_simulation(error):
            raise NotSimulated(str(gap)) from None
        is_ours = isinstance(error, InputError | RunError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        raise RunError(f"{message}\n\n{traceback.format_exc()}") from None


def _gap_in_simulation(error: BaseException | None) -> NotImplementedError | None:
    """Among an error's causes. All of torch's operators are called from that package too."""
    while error is not None:
        if isinstance(error, NotImplementedError):
            raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if raised_in.is_relative_to(Path(simulated_gpu.__file__).parent):
                return error
        error = error.__cause__
    return None
