"""The bridge's LoRA adapters on a model: their first values, their factors, and merged weights.

A weight [outputs, inputs] has two factors. A, [rank, inputs], is its adapter's `linear_in`, and B, [outputs, rank], is
its `linear_out`.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.peft.lora_layers import LoRALinear
from megatron.bridge.peft.lora_merge import LoRAMerge
from megatron.bridge.peft.utils import ParallelLinearAdapter
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.models.experts import Read, hf_names
from nemo_rl_mg.models.peft_folder import Factors

# The ends of Megatron's names. PEFT refuses an adapter on Mamba's output projection.
TARGETS = {
    "attention": ("linear_qkv", "linear_proj", "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
    "mlp": ("linear_fc1", "linear_fc2"),
    "mamba": ("mixer.in_proj",),
}


class Adapters:
    """Megatron fuses q, k and v, and gate and up, so each of those sets shares its first factor, A."""

    def __init__(self, chunks: list[MegatronModule], tasks: list[WeightConversionTask], recipe: ResolvedRecipe) -> None:
        lora = recipe.model.lora
        assert lora
        self._chunks = chunks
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
        self._hf_names = {task.param_weight: hf_names(task) for task in tasks if task.param_weight in self._adapters}
        for layer in layers:
            if hasattr(layer.to_wrap, "layer_norm_weight"):  # the adapter's input is then that norm's output
                layer.to_wrap.return_layernorm_output = True
            self._initialise(layer.to_wrap.weight, recipe.train.seed)

    def switched_off(self) -> AbstractContextManager[None]:
        return self._peft.disable_adapter(self._chunks)

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        adapter = self._adapters.get(weight)
        if adapter is None:
            return weight
        merged = LoRAMerge().merge(
            weight.float(),
            adapter.linear_out.weight.float(),
            adapter.linear_in.weight.float(),
            self._alpha,
            self._lora_rank,
            tp_group=adapter.tp_group,
        )
        return merged.to(weight.dtype)

    @torch.no_grad()
    def factors(self, export: Callable[[Read], Iterator[tuple[str, Tensor]]]) -> Factors:
        """A and B of each weight, by its name in the folder. Only the first rank gets them.

        B's rows are in its weight's order, so it is exported as that weight's first columns.
        """
        a_by_name = self._gather_a()
        factors = {}
        for name, padded_b in export(self._padded_b):
            if name in a_by_name:
                b = padded_b[:, : self._lora_rank].to("cpu", copy=True)
                factors[name] = (a_by_name[name], b)
        return factors

    def _gather_a(self) -> dict[str, Tensor]:
        """Each whole A, on the first rank's host. The other ranks get none."""
        local: dict[str, Tensor] = {}
        for weight, adapter in self._adapters.items():
            a = Ranks(adapter.tp_group).gather(adapter.linear_in.weight, _split_dim_of_a(adapter))
            a = a.to("cpu", copy=True)
            for name in self._hf_names[weight]:
                local[name] = a
        by_rank: list[dict[str, Tensor]] = [{} for _ in range(dist.get_world_size())]
        dist.gather_object(local, by_rank if dist.get_rank() == 0 else None)
        a_by_name: dict[str, Tensor] = {}
        for of_one_rank in by_rank:
            a_by_name.update(of_one_rank)
        return a_by_name

    def _padded_b(self, weight: Tensor) -> Tensor:
        """B, with columns of zeros up to the shape of this rank's slice of the weight."""
        adapter = self._adapters.get(weight)
        if adapter is None:
            return weight
        b = adapter.linear_out.weight
        if adapter.input_is_parallel:  # the rank has all of the weight's rows, but only a slice of B's
            b = Ranks(adapter.tp_group).gather(b, 0)
        return F.pad(b, (0, weight.shape[1] - self._lora_rank))

    @torch.no_grad()
    def _initialise(self, weight: Tensor, seed: int) -> None:
        """Draws A as PEFT does, but from the weight's name: the bridge's values would depend on the layout."""
        adapter = self._adapters[weight]
        name = self._hf_names[weight][0]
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
    for kind, endings in TARGETS.items():
        if module_name.endswith(endings):
            return "experts" if ".experts." in module_name else kind
    return None


def _split_dim_of_a(adapter: ParallelLinearAdapter) -> int:
    """The tensor-parallel ranks split A's inputs in a row-parallel layer, and otherwise its rank."""
    return 1 if adapter.input_is_parallel else 0
