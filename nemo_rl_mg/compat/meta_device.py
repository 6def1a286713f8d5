"""Lets one process build a rank's part of a model of any size: with no memory for its weights, and with no peers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextmanager
def absent_world(rank: int, size: int) -> Iterator[None]:
    """Its collectives do nothing. Megatron and vLLM ask for some groups on gloo, which would wait for the peers."""

    def new_fake_group(ranks: list[int] | None = None, *_: object, **__: object) -> Any:
        return distributed_c10d.new_group(ranks, backend="fake")

    # By their first names, since the simulated GPU puts gloo behind those of `dist`.
    distributed_c10d.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        with patch.object(dist, "new_group", new_fake_group):
            yield
    finally:
        dist.destroy_process_group()


class MetaWeights(TorchFunctionMode):
    """Tensors that are made without values, as every matrix is, go on the meta device and stay there.

    `torch.device("meta")` would not do: layers name their device, and RoPE's frequencies are read as they are made.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        if function is torch.Tensor.cuda and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs)
