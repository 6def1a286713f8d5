"""vLLM keeps to its CPU back end. The simulated GPU is there for our code around it, and gone while vLLM's own runs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.compat import vllm_cpu
from nemo_rl_mg.compat.simulated_gpu import device
from nemo_rl_mg.compat.simulated_gpu.imports import around_import
from nemo_rl_mg.compat.simulated_gpu.memory import WrongDevice, require_gpu

Weights = Iterator[tuple[str, Tensor]]


def hooks() -> list[Any]:
    return [around_import("vllm", _on_the_cpu)]


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    with device.absent():
        vllm_cpu.load_kernels()
        yield
        vllm_cpu.install()
        from vllm import EngineArgs, LLMEngine
        from vllm.model_executor.model_loader import reload

    for name in ("initialize_layerwise_reload", "finalize_layerwise_reload"):
        setattr(reload, name, device.absent()(getattr(reload, name)))
    EngineArgs.create_engine_config = _with_cpu_options(EngineArgs.create_engine_config)
    start = device.absent()(LLMEngine.from_engine_args)
    LLMEngine.from_engine_args = lambda arguments, *more: _Engine(arguments.enable_sleep_mode, start(arguments, *more))


def _with_cpu_options(create_config: Callable[..., Any]) -> Callable[..., Any]:
    @device.absent()
    def create(arguments: Any, *more: Any, **options: Any) -> Any:
        vars(arguments).update(vllm_cpu.engine_options(is_hybrid=arguments.mamba_ssm_cache_dtype == "float32"))
        vars(arguments).update(enable_sleep_mode=False, moe_backend="auto")
        return create_config(arguments, *more, **options)

    return create


class _Engine:
    """An `LLMEngine` that, as on a GPU, loses its weights when it sleeps, and can't run until all of it is awake."""

    def __init__(self, may_sleep: bool, engine: Any) -> None:
        self._engine, self._may_sleep, self._asleep = engine, may_sleep, set[str]()
        with device.absent():
            self._model = engine.apply_model(lambda model: model)[0]
            vllm_cpu.mend_experts(self._model)
        self._model.load_weights = functools.partial(self._load, self._model.load_weights)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._engine, name)
        return device.absent()(found) if callable(found) else found

    @device.absent()
    def sleep(self, level: int, mode: str) -> None:
        if not self._may_sleep:
            raise RuntimeError("The engine was started without enable_sleep_mode.")
        self._engine.sleep(level=level, mode=mode)
        self._asleep = {"weights", "kv_cache"}
        for parameter in self._model.parameters():
            parameter.data.fill_(torch.nan)

    @device.absent()
    def wake_up(self, parts: list[str]) -> None:
        self._engine.wake_up(parts)
        self._asleep -= set(parts)

    @device.absent()
    def step(self) -> Any:
        if self._asleep:
            raise WrongDevice(f"vLLM was asked to generate while its {min(self._asleep)} had no memory.")
        return self._engine.step()

    @device.absent()
    def _load(self, load_weights: Callable[[Weights], Any], weights: Weights) -> Any:
        if "weights" in self._asleep:
            raise WrongDevice("vLLM was sent weights while its own had no memory.")
        return load_weights(_from_the_gpu(iter(weights)))


def _from_the_gpu(weights: Weights) -> Weights:
    """They come from a generator of ours, which runs between vLLM's own lines."""
    while True:
        with device.present_again():
            weight = next(weights, None)
            if weight is None:
                return
            _, tensor = weight
            if not tensor.is_meta:  # as it is while a sync is planned
                received = getattr(tensor, "received", None)  # the slices of a tensor that is not whole
                require_gpu("vLLM's weight loader", received.matrices.values() if received else [tensor])
        yield weight
