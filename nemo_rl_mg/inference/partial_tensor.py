"""A tensor of a whole weight's shape, which has values only in the slices that one engine rank reads.

vLLM's loaders take whole tensors and cut their own slices out of them. With this they run unchanged on what was sent.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.resharding.slices import Box, Received, Slice, box_around, matrix_shape


def as_tensor(received: Received) -> Tensor:
    whole = received.matrices.get(Box.whole(received.shape))
    if whole is not None:
        return whole.view(received.shape)
    some = next(iter(received.matrices.values()))
    return PartialTensor(torch.empty(received.shape, dtype=some.dtype, device="meta"), received)


class PartialTensor(Tensor):
    meta: Tensor  # which view of the whole tensor this is
    received: Received

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor, received: Received) -> "PartialTensor":
        layout = meta.shape, meta.stride(), meta.storage_offset()
        device = next(iter(received.matrices.values())).device
        self: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=device)
        self.meta = meta
        self.received = received
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not operator.is_view:
            args, kwargs = tree_map_only(PartialTensor, PartialTensor._real_view, (args, kwargs))
            return operator(*args, **kwargs)
        viewed = args[0]
        result = operator(viewed.meta, *args[1:], **kwargs)
        if isinstance(result, Tensor):
            return PartialTensor(result, viewed.received)
        return [PartialTensor(view, viewed.received) for view in result]

    def _real_view(self) -> Tensor:
        """The same view, of the slice that holds it. A step down one row is shorter there."""
        name, shape, matrices = self.received
        if not self.meta.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        _, columns = matrix_shape(shape)
        wanted = box_around(self.meta, columns)
        box = next((box for box in matrices if box.contains(wanted)), None)
        if box is None:
            raise RunError(f"The engine reads {Slice(name, wanted)}, which it did not when the sync was planned.")

        def in_slice(distance: int) -> int:
            down, across = divmod(distance, columns)
            return down * box.shape[1] + across

        matrix = matrices[box]
        corner = box.top * columns + box.left
        offset = matrix.storage_offset() + in_slice(int(self.meta.storage_offset()) - corner)
        return matrix.as_strided(self.shape, [in_slice(stride) for stride in self.meta.stride()], offset)
