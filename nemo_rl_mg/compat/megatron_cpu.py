"""Lets Megatron, which names CUDA throughout, run in a process that has only a CPU."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup, Work
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
NORM_PIECE_ELEMENTS = 1 << 18

GATHER_AT_ONCE = "all_gather_single_coalesced"
_gather_at_once = getattr(torch.distributed.ProcessGroup, GATHER_AT_ONCE)


class _Synchronous:
    """A stream or an event, on a device whose work is done by the time a call returns."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def _nothing(self, *args: object) -> None: ...

    wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: object = None) -> "_Synchronous":
        return self


def _names_a_gpu(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int  # an index, and not a bool


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory or func is torch.Tensor.record_stream:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:  # the optimizer asserts torch.cuda.* names
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.Tensor.to and len(args) > 1 and _names_a_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        if not kwargs:
            return func(*args)
        if _names_a_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def gather_uneven(outputs: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """gloo gathers only equal shares, and Megatron's expert-tensor parallelism has others."""
    if all(output.shape == tensor.shape for output in outputs):
        return torch.distributed.distributed_c10d.all_gather(outputs, tensor, group, async_op)
    outputs[group.rank()].detach().copy_(tensor.detach())
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def gather_each_type(group: ProcessGroup, outputs: list[Tensor], tensors: list[Tensor], *options: Any) -> Work | None:
    """gloo joins what it gathers at once into one tensor, and silently garbles it if the types differ.

    FSDP gathers a layer at once, and a bfloat16 Mamba layer has float32 parameters too.
    """
    work = None
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        if work is not None:
            work.wait()
        outputs_of_type = [output for output in outputs if output.dtype == dtype]
        tensors_of_type = [tensor for tensor in tensors if tensor.dtype == dtype]
        work = _gather_at_once(group, outputs_of_type, tensors_of_type, *options)
    return work


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Even in a group of one, gloo copies a buffer out and back."""

    def call(output: Tensor, tensor: Tensor, group: ProcessGroup, **options: Any) -> Work | None:
        if group.size() == 1 and output.data_ptr() == tensor.data_ptr():
            return None
        return collective(output, tensor, group=group, **options)

    return call


def _norm(chunk_size: int, overflow: Tensor, lists: list[list[Tensor]], per_tensor: bool) -> tuple[Tensor, None]:
    """In pieces, since `torch.norm` of a long float32 tensor loses three digits on a CPU."""
    sums_of_squares = []
    for tensor in lists[0]:
        for piece in tensor.flatten().split(NORM_PIECE_ELEMENTS):
            sums_of_squares.append(piece.dot(piece))
    total = torch.stack(sums_of_squares).double().sum(0, keepdim=True)
    return total.sqrt().float(), None


def _already_on_cpu(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """The MoE dispatcher needs its split sizes as an array, but converts only those that it has moved."""
    if as_numpy and torch.is_tensor(tensor):
        return tensor.numpy()
    return tensor


def _cpu_mesh(groups: list[ProcessGroup], device_type: str, **options: Any) -> DeviceMesh:
    return DeviceMesh.from_group(groups, "cpu", **options)


@cache
def install() -> None:
    """For good, in this thread. Call it after importing Megatron."""
    from megatron.core.optimizer import clip_grads
    from megatron.core.transformer.moe import token_dispatcher

    _replace_devices_and_streams()
    _replace_random_states()
    _replace_collectives()
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    clip_grads.l2_norm_impl = _norm
    _CudaMeansCpu().__enter__()


def _replace_devices_and_streams() -> None:
    from megatron.core.distributed.fsdp import mcore_adapter_v1 as fsdp
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    stream = _Synchronous()
    vars(torch.cuda).update(
        current_device=lambda: CPU,  # not an index: `_CudaMeansCpu` is off during a backward pass
        synchronize=lambda device=None: None,
        Stream=_Synchronous,
        Event=_Synchronous,
        current_stream=lambda device=None: stream,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
    )
    # These two make a `torch.device` of the current device's index.
    with_an_index = patch.object(torch.cuda, "current_device", lambda: 0)
    RotaryEmbedding._get_cached_emb = with_an_index(RotaryEmbedding._get_cached_emb)
    fsdp.MegatronFSDP.__init__ = with_an_index(fsdp.MegatronFSDP.__init__)
    fsdp.DeviceMesh = SimpleNamespace(from_group=_cpu_mesh)


def _replace_random_states() -> None:
    """Megatron's tracker of random states saves and restores the device's."""
    from megatron.core.tensor_parallel import random

    vars(torch.cuda).update(
        get_rng_state=lambda device=None: torch.get_rng_state(),
        manual_seed=torch.default_generator.manual_seed,
    )
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def _replace_collectives() -> None:
    from megatron.core.distributed import param_and_grad_buffer as buffers

    vars(torch.distributed)["all_gather"] = gather_uneven
    setattr(ProcessGroup, GATHER_AT_ONCE, gather_each_type)
    buffers.dist_all_gather_func = _unless_alone(buffers.dist_all_gather_func)
    buffers.dist_reduce_scatter_func = _unless_alone(buffers.dist_reduce_scatter_func)
