"""The bridge's LoRA adapters on a model: their first values, their factors, and merged weights.

A weight [outputs, inputs] has two factors. A, [rank, inputs], is its adapter's `linear_in`, and B, [outputs, rank], is
its `linear_out`.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.peft.lora_layers import LoRALinear
from megatron.bridge.peft.lora_merge import LoRAMerge
from megatron.bridge.peft.utils import ParallelLinearAdapter
from megatron.core import parallel_state
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.models.mtp import PREFIX as MTP_PREFIX
from nemo_rl_mg.models.peft_folder import Factors
from nemo_rl_mg.models.placements import Placements
from nemo_rl_mg.resharding.slices import Box

# The ends of Megatron's names. PEFT refuses an adapter on Mamba's output projection.
TARGETS = {
    "attention": ("linear_qkv", "linear_proj", "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
    "mlp": ("linear_fc1", "linear_fc2"),
    "mamba": ("mixer.in_proj",),
}


@dataclass(frozen=True, eq=False)
class LocalFactors:
    """As much of A and B as a rank's slice of the weight, [rows, columns], takes."""

    a: Tensor  # [rank, columns]
    b: Tensor  # [rows, rank]
    scale: float

    def product(self) -> Tensor:
        """[rows, columns], in float32"""
        return self.scale * (self.b.float() @ self.a.float())


class Adapters:
    """Megatron fuses q, k and v, and gate and up, so each of those sets shares its first factor, A."""

    def __init__(
        self,
        chunks: list[MegatronModule],
        tasks: list[WeightConversionTask],
        placements: Placements,
        recipe: ResolvedRecipe,
    ) -> None:
        lora = recipe.model.lora
        assert lora
        self._chunks = chunks
        self._placements = placements
        self._lora_rank = lora.rank
        self._alpha = lora.scale * lora.rank

        target_modules = _target_modules(chunks, lora.targets, recipe.cluster.device)
        self._peft = LoRA(target_modules=target_modules, dim=self._lora_rank, alpha=self._alpha)
        for chunk in chunks:
            chunk.requires_grad_(False)
        if target_modules:  # a pipeline stage may have none
            self._peft(chunks)

        layers: list[LoRALinear] = []
        for chunk in chunks:
            layers += [module for module in chunk.modules() if isinstance(module, LoRALinear)]
        # Both are by the frozen weight.
        self._adapters = {layer.to_wrap.weight: layer.adapter for layer in layers}
        self._tasks = {task.param_weight: task for task in tasks if task.param_weight in self._adapters}
        for task in placements.gathered:
            if task.param_weight in self._adapters:
                raise InputError(f"model.lora.targets: {_first_name(task)} is not stored as the layer has it.")
        for layer in layers:
            if hasattr(layer.to_wrap, "layer_norm_weight"):  # the adapter's input is then that norm's output
                layer.to_wrap.return_layernorm_output = True
            self._initialise(layer.to_wrap.weight, recipe.train.seed)

    def switched_off(self) -> AbstractContextManager[None]:
        return self._peft.disable_adapter(self._chunks)

    @torch.no_grad()
    def merged(self, weight: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """`read` gives a parameter's values."""
        adapter = self._adapters.get(weight)
        if adapter is None:
            return read(weight)
        merged = LoRAMerge().merge(
            read(weight).float(),
            read(adapter.linear_out.weight).float(),
            read(adapter.linear_in.weight).float(),
            self._alpha,
            self._lora_rank,
            tp_group=adapter.tp_group,
        )
        return merged.to(weight.dtype)

    @torch.no_grad()
    def local_factors(self, read: Callable[[Tensor], Tensor]) -> dict[Tensor, LocalFactors]:
        """By the frozen weight. Every rank must call it. `read` gives a parameter's values."""
        factors = {}
        for weight, adapter in self._adapters.items():
            a = read(adapter.linear_in.weight).detach()
            b = read(adapter.linear_out.weight).detach()
            # The tensor-parallel ranks always split B's rows, and in a column-parallel layer A's rank.
            if adapter.input_is_parallel:
                b = Ranks(adapter.tp_group).gather(b, 0)
            else:
                a = Ranks(adapter.tp_group).gather(a, 0)
            factors[weight] = LocalFactors(a, b, self._alpha / self._lora_rank)
        return factors

    def factors(self, read: Callable[[Tensor], Tensor] = Tensor.detach) -> Factors:
        """The whole A and B of each weight, by its name in the folder, on the first rank's host alone."""
        local = self.local_factors(read)
        own = []
        for part in self._placements.parts:
            if part.parameter in local and _is_first_copy(self._tasks[part.parameter]):
                top, bottom, left, right = part.local_box
                a = local[part.parameter].a[:, left:right].to("cpu", copy=True)
                b = local[part.parameter].b[top:bottom].to("cpu", copy=True)
                own.append((part.name, self._placements.tensors[part.name].shape, part.box, a, b))
        by_rank: list[list[tuple[str, tuple[int, ...], Box, Tensor, Tensor]]] = [
            [] for _ in range(dist.get_world_size())
        ]
        dist.gather_object(own, by_rank if dist.get_rank() == 0 else None)

        factors: Factors = {}
        for of_rank in by_rank:
            for name, (rows, columns), box, a, b in of_rank:
                if name not in factors:
                    factors[name] = a.new_empty(self._lora_rank, columns), b.new_empty(rows, self._lora_rank)
                whole_a, whole_b = factors[name]
                whole_a[:, box.left : box.right] = a
                whole_b[box.top : box.bottom] = b
        return factors

    @torch.no_grad()
    def _initialise(self, weight: Tensor, seed: int) -> None:
        """Draws A as PEFT does, but from the weight's name: the bridge's values would depend on the layout."""
        adapter = self._adapters[weight]
        name = _first_name(self._tasks[weight])
        local_inputs = weight.shape[1]
        if self._lora_rank > local_inputs:
            raise InputError(f"model.lora.rank must be at most {local_inputs}, the inputs of {name} on a rank.")
        tensor_ranks = Ranks(adapter.tp_group)
        inputs = local_inputs * tensor_ranks.size if adapter.input_is_parallel else local_inputs

        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        uniform = 2 * torch.rand(self._lora_rank, inputs, generator=generator) - 1
        whole_a = uniform / inputs**0.5
        slices = whole_a.chunk(tensor_ranks.size, _split_dim_of_a(adapter))
        adapter.linear_in.weight.copy_(slices[tensor_ranks.rank])


def _first_name(task: WeightConversionTask) -> str:
    """Of a weight's names in the folder: that of q for q, k and v, and that of gate for gate and up."""
    return str(task.hf_param_names[0])


def _is_first_copy(task: WeightConversionTask) -> bool:
    """Of the data-parallel copies of this rank's slice of a weight."""
    if task.mapping.is_expert:
        return bool(parallel_state.get_expert_data_parallel_rank() == 0)
    return bool(parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0)


def _target_modules(chunks: list[MegatronModule], targets: Sequence[str], device: str) -> list[str]:
    """The names of this rank's modules that get an adapter. Some rank must have one."""
    names: set[str] = set()
    for chunk in chunks:
        names.update(name for name, _ in chunk.named_modules() if _target_kind(name) in targets)
    count_on_all_ranks = torch.tensor(len(names), device=device)
    dist.all_reduce(count_on_all_ranks)
    if not count_on_all_ranks:
        raise InputError(f"model.lora.targets: the model has no {' or '.join(targets)} projection.")
    return sorted(names)


def _target_kind(module_name: str) -> str | None:
    """Which value of model.lora.targets stands for this module."""
    if module_name.startswith(MTP_PREFIX):
        return None
    for kind, endings in TARGETS.items():
        if module_name.endswith(endings):
            return "experts" if ".experts." in module_name else kind
    return None


def _split_dim_of_a(adapter: ParallelLinearAdapter) -> int:
    """The tensor-parallel ranks split A's inputs in a row-parallel layer, and otherwise its rank."""
    return 1 if adapter.input_is_parallel else 0
