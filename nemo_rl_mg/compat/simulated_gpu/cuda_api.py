"""`torch.cuda` and `torch.accelerator`, for a node of H100s whose work is done by the time a call returns."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from nemo_rl_mg.compat.simulated_gpu.memory import gpu_named, state

NAME, CAPABILITY, MEMORY_BYTES = "Simulated GPU", (9, 0), 80 << 30


def _nothing(*arguments: object, **options: object) -> None: ...


class Stream:
    """Or an event."""

    cuda_stream = 0
    __init__ = wait_stream = wait_event = wait = record = synchronize = __enter__ = __exit__ = _nothing

    def record_event(self, event: object = None) -> "Stream":
        return self

    def query(self) -> bool:
        return True


def patches(gpus: int) -> dict[Any, dict[str, Any]]:
    stream = Stream()

    def index_of(device: Any) -> int:
        index = gpu_named("cuda" if device is None else device)
        if index is None or not 0 <= index < gpus:
            raise RuntimeError(f"CUDA error: invalid device ordinal: {device}, of {gpus} GPUs")
        return index

    def set_device(device: Any) -> None:
        state.current_gpu = index_of(device)

    @contextmanager
    def on_device(device: Any) -> Iterator[None]:
        before = state.current_gpu
        set_device(device)
        try:
            yield
        finally:
            set_device(before)

    def properties(device: Any = None) -> Any:
        return SimpleNamespace(
            name=NAME,
            major=CAPABILITY[0],
            minor=CAPABILITY[1],
            total_memory=MEMORY_BYTES,
            multi_processor_count=132,
            uuid=f"simulated-{index_of(device)}",
        )

    common = {
        "is_available": lambda: True,
        "device_count": lambda: gpus,
        "current_stream": lambda device=None: stream,
        "synchronize": _nothing,
        "empty_cache": _nothing,
    }
    # Megatron's tracker of random states saves and restores these. The numbers themselves come from the host's.
    generators = tuple(torch.Generator() for _ in range(gpus))
    starting = {"_lazy_init": _nothing, "_lazy_call": lambda call, **_: call()}
    counting = {"current_device": lambda: state.current_gpu, "device_count": lambda: gpus}
    cuda = {
        "default_generators": generators,
        "is_initialized": lambda: True,
        "set_device": set_device,
        "device": on_device,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_bf16_supported": lambda including_emulation=True: True,
        "Stream": Stream,
        "Event": Stream,
        "stream": nullcontext,
        "default_stream": lambda device=None: stream,
        "is_current_stream_capturing": lambda: False,
    }
    return {
        torch.cuda: common | starting | counting | cuda,
        torch.Tensor: {"record_stream": _nothing},
        torch.cuda.random: starting | counting,
        torch.accelerator: common
        | {"set_device_index": set_device, "current_device_index": counting["current_device"]},
    }
