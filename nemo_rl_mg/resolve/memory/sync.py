"""The bytes that a weight sync puts on its busiest link: what one device sends, or what it receives.

The sync's own planner works it out, on a coarse model. In a set of layers, the tensors that are split alike are taken
for one: a matrix of bytes with a row for each expert, whose columns the tensor-parallel ranks split.
"""

import math
from collections import Counter
from typing import NamedTuple

import torch

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.resharding.plan import Chain, Need, make_plan
from nemo_rl_mg.resharding.slices import Box, Holdings, Slice, TensorInfo
from nemo_rl_mg.resolve.memory.blocks import Block
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.engine import EngineMemory
from nemo_rl_mg.resolve.memory.model import layers_on_pipeline_ranks
from nemo_rl_mg.resolve.memory.state import dtype_bytes, is_split_by_trainer

# Of a stage's layers, times the ranks of a replica. With fewer, the senders' loads would be too coarse to even out.
LEAST_SETS = 64


class _Share(NamedTuple):
    """One of so many equal parts."""

    number: int = 0
    parts: int = 1

    def of(self, whole: range) -> range:
        return whole[len(whole) * self.number // self.parts : len(whole) * (self.number + 1) // self.parts]


class _Tensor(NamedTuple):
    name: str
    info: TensorInfo
    is_expert: bool
    is_split_by_trainer: bool
    engine_slices: int

    def slice(self, experts: _Share, *columns: _Share) -> Slice:
        """Each share of the columns is one of the share before it."""
        own_rows = experts.of(range(self.info.shape[0]))
        own_columns = range(self.info.shape[1])
        for share in columns:
            own_columns = share.of(own_columns)
        return Slice(self.name, Box(own_rows.start, own_rows.stop, own_columns.start, own_columns.stop))


def busiest_link_bytes(recipe: ResolvedRecipe) -> int:
    if not recipe.generates:
        return 0
    model = _CoarseModel(recipe)
    holdings = [model.holdings(rank) for rank in range(recipe.trainer_ranks)]
    replica_devices = recipe.generation.replica_devices
    first_device = recipe.devices - recipe.generator_devices
    chains = []
    for rank in range(replica_devices):
        in_each_replica = range(first_device + rank, recipe.devices, replica_devices)
        chains.append(Chain(list(in_each_replica), model.needs(rank)))

    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for _, sender, receiver, size in make_plan(holdings, chains, recipe.generation.bucket_bytes).transfers():
        sent[sender] += size
        received[receiver] += size
    return max([0, *sent.values(), *received.values()])


class _CoarseModel:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self._engine = engine = EngineMemory(recipe)
        model = architecture_of(recipe)
        self._on_trainer_stages: list[list[_Tensor]] = [[] for _ in range(recipe.parallel.pipeline)]
        self._on_engine_stages: list[list[_Tensor]] = [[] for _ in engine.stages]

        embedding = Block((model.embedding,))
        self._add(embedding, 0, list(filter(engine.has_embedding, engine.stages)))
        self._add(model.first, 0, [0])
        # Under FSDP each value has only one holder, so there is nothing to even out.
        sets = 1 if recipe.parallel.fully_sharded else math.ceil(LEAST_SETS / recipe.generation.replica_devices)
        for trainer_stage, turns in enumerate(layers_on_pipeline_ranks(recipe.parallel, range(len(model.layers)))):
            for engine_stage, of_engine in enumerate(engine.layer_numbers):
                layers = [model.layers[number] for turn in turns for number in turn if number in of_engine]
                for start in range(sets):
                    self._add(sum(layers[start::sets], Block()), trainer_stage, [engine_stage])
        self._add(model.last, -1, [-1])
        if recipe.drafts_by_mtp:
            self._add(model.draft, -1, [-1])
        if not model.is_tied:
            self._add(embedding, -1, list(filter(engine.has_output_layer, engine.stages)))

    def holdings(self, trainer_rank: int) -> Holdings:
        """Within a stage, the ranks that split a tensor are neighbours. Then come the expert-parallel ones."""
        parallel = self._recipe.parallel
        stage_ranks = self._recipe.trainer_ranks // parallel.pipeline
        stage, rank = divmod(trainer_rank, stage_ranks)
        tensors = self._on_trainer_stages[stage]
        slices = []
        for tensor in tensors:
            splitters = parallel.expert_tensor if tensor.is_expert else parallel.tensor
            expert_ranks = parallel.expert if tensor.is_expert else 1
            experts = _Share(rank // splitters % expert_ranks, expert_ranks)
            columns = _Share(rank % splitters, splitters) if tensor.is_split_by_trainer else _Share()
            ranks_per_copy = splitters * expert_ranks
            shard = _Share(rank // ranks_per_copy, stage_ranks // ranks_per_copy)
            slices.append(tensor.slice(experts, columns, shard if parallel.fully_sharded else _Share()))
        return Holdings({tensor.name: tensor.info for tensor in tensors}, slices)

    def needs(self, engine_rank: int) -> list[Need]:
        """Where there are fewer slices than ranks, neighbours have copies."""
        generation = self._recipe.generation
        data_rank = engine_rank // generation.devices_per_dp_rank
        tensor_rank = engine_rank % generation.tensor_parallel
        among_tensor_ranks = _Share(tensor_rank, generation.tensor_parallel)
        stage_ranks = generation.tensor_parallel * generation.data_parallel
        among_stage_ranks = _Share(data_rank * generation.tensor_parallel + tensor_rank, stage_ranks)

        needs = []
        for tensor in self._on_engine_stages[self._engine.stage_of(engine_rank)]:
            place = among_stage_ranks if tensor.is_expert else among_tensor_ranks
            experts = place if tensor.is_expert and generation.expert_parallel else _Share()
            columns = _Share(place.number * tensor.engine_slices // place.parts, tensor.engine_slices)
            needs.append([tensor.slice(experts, columns)])
        return needs

    def _add(self, block: Block, trainer_stage: int, engine_stages: list[int]) -> None:
        """Weights travel in `model.dtype`, to an FP8 engine too."""
        row_bytes: Counter[tuple[bool, bool, int]] = Counter()
        for weight in block.weights:
            for values, engine_slices in self._engine.cuts(weight):
                splitting = weight.kind == "expert", is_split_by_trainer(weight, self._recipe), engine_slices
                row_bytes[splitting] += values * dtype_bytes(self._recipe)
        for splitting, size in row_bytes.items():
            is_expert, _, _ = splitting
            info = TensorInfo((block.expert_ranks if is_expert else 1, size), torch.uint8)
            name = str(sum(map(len, self._on_trainer_stages)))
            tensor = _Tensor(name, info, *splitting)
            self._on_trainer_stages[trainer_stage].append(tensor)
            for stage in engine_stages:
                self._on_engine_stages[stage].append(tensor)
