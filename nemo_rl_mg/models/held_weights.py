"""The slices of the folder's tensors that one rank has, for a sync or an export to read."""

from collections import defaultdict
from functools import lru_cache

from torch import Tensor

from nemo_rl_mg.models.lora import LocalFactors
from nemo_rl_mg.models.placements import Placement, Placements, ShardOf
from nemo_rl_mg.resharding.slices import Box, Holdings, Slice, TensorInfo, matrix_shape


class HeldWeights:
    """It calls no other rank, and holds until the weights next change."""

    def __init__(
        self,
        placements: Placements,
        shard_of: ShardOf,
        gathered: dict[str, Tensor],
        factors: dict[Tensor, LocalFactors],
    ) -> None:
        """`gathered` are whole tensors that this rank keeps for the others. `factors` are by their frozen weight."""
        self._shard_of = shard_of
        self._factors = factors
        self._tensors = dict(placements.tensors)
        self._parts: dict[str, list[Placement]] = defaultdict(list)
        for placement in placements.parts:
            self._parts[placement.name] += placement.in_shard(shard_of)
        self._gathered = gathered
        for name, tensor in gathered.items():
            self._tensors[name] = TensorInfo(tuple(tensor.shape), tensor.dtype)
        # A weight's pieces are mostly read one after another.
        self._adapter_product = lru_cache(maxsize=1)(LocalFactors.product)

    def holdings(self) -> Holdings:
        slices = [Slice(part.name, part.box) for parts in self._parts.values() for part in parts]
        slices += [Slice(name, Box.whole(tensor.shape)) for name, tensor in self._gathered.items()]
        return Holdings(self._tensors, slices)

    def read(self, name: str, box: Box) -> Tensor:
        """A part of one of its slices, as a matrix, with any adapter merged."""
        if name in self._gathered:
            tensor = self._gathered[name]
            return box.of(tensor.view(matrix_shape(tensor.shape)))
        part = next(part for part in self._parts[name] if part.box.contains(box)).part(box)
        values = part.view(self._shard_of)
        factors = self._factors.get(part.parameter)
        if factors is None:
            return values
        # A part of the whole product, since the product of parts could round otherwise.
        merged = values.float() + part.local_box.of(self._adapter_product(factors))
        return merged.to(values.dtype)
