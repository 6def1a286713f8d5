"""The bridge's LoRA adapters on a model: their first values, their factors, and merged weights."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.peft.lora_layers import LoRALinear
from megatron.bridge.peft.lora_merge import LoRAMerge
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels.ranks import Ranks
from nemo_rl_mg.models.experts import Read, stored_names
from nemo_rl_mg.models.peft_folder import Factors

# The ends of Megatron's names. PEFT refuses an adapter on Mamba's output projection.
TARGETS = {
    "attention": ("linear_qkv", "linear_proj", "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
    "mlp": ("linear_fc1", "linear_fc2"),
    "mamba": ("mixer.in_proj",),
}


class Adapters:
    """Megatron fuses q, k and v, and gate and up, so each of those sets shares its first factor, A."""

    def __init__(self, chunks: list[Any], tasks: list[Any], recipe: ResolvedRecipe) -> None:
        assert recipe.model.lora
        self._chunks, options = chunks, recipe.model.lora
        self._rank, self._alpha = options.rank, options.scale * options.rank
        chosen = {name for chunk in chunks for name, _ in chunk.named_modules() if _kind(name) in options.targets}
        everywhere = torch.tensor(len(chosen), device=recipe.cluster.device)
        torch.distributed.all_reduce(everywhere)
        if not everywhere:
            raise InputError(f"model.lora.targets: the model has no {' or '.join(options.targets)} projection.")
        self._peft = LoRA(target_modules=sorted(chosen), dim=self._rank, alpha=self._alpha)
        for chunk in chunks:
            chunk.requires_grad_(False)
        if chosen:
            self._peft(chunks)
        wrapped = [module for chunk in chunks for module in chunk.modules() if isinstance(module, LoRALinear)]
        self._adapters = {module.to_wrap.weight: module.adapter for module in wrapped}
        self._names = {task.param_weight: stored_names(task) for task in tasks if task.param_weight in self._adapters}
        for module in wrapped:
            if hasattr(module.to_wrap, "layer_norm_weight"):
                module.to_wrap.return_layernorm_output = True
            self._initialise(module.to_wrap.weight, recipe.train.seed)

    def switched_off(self) -> AbstractContextManager[None]:
        return self._peft.disable_adapter(self._chunks)

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        if (adapter := self._adapters.get(weight)) is None:
            return weight
        parts = (one.float() for one in (weight, adapter.linear_out.weight, adapter.linear_in.weight))
        return LoRAMerge().merge(*parts, self._alpha, self._rank, tp_group=adapter.tp_group).to(weight.dtype)

    @torch.no_grad()
    def factors(self, export: Callable[[Read], Iterator[tuple[str, Tensor]]]) -> Factors:
        """A and B of each weight, by its name in the folder. Only the first rank gets them.

        B's rows are in its weight's order, so it is exported as that weight's first columns.
        """

        def widened(weight: Tensor) -> Tensor:
            if (adapter := self._adapters.get(weight)) is None:
                return weight
            b = adapter.linear_out.weight
            b = Ranks(adapter.tp_group).gather(b, 0) if adapter.input_is_parallel else b
            return torch.nn.functional.pad(b, (0, weight.shape[1] - self._rank))

        own: dict[str, Tensor] = {}
        for weight, adapter in self._adapters.items():
            a = Ranks(adapter.tp_group).gather(adapter.linear_in.weight, int(adapter.input_is_parallel))
            own |= dict.fromkeys(self._names[weight], a.to("cpu", copy=True))
        shares: list[Any] = [{}] * torch.distributed.get_world_size()
        torch.distributed.gather_object(own, shares if torch.distributed.get_rank() == 0 else None)
        firsts = {name: a for share in shares for name, a in share.items()}
        return {
            name: (firsts[name], b[:, : self._rank].to("cpu", copy=True))
            for name, b in export(widened)
            if name in firsts
        }

    @torch.no_grad()
    def _initialise(self, weight: Tensor, seed: int) -> None:
        """As PEFT does, but from the weight's name: the bridge's values would depend on the layout."""
        adapter, name = self._adapters[weight], self._names[weight][0]
        if self._rank > weight.shape[1]:
            raise InputError(f"model.lora.rank must be at most {weight.shape[1]}, the inputs of {name} on a rank.")
        ranks, dim = Ranks(adapter.tp_group), int(adapter.input_is_parallel)
        inputs = weight.shape[1] * ranks.size**dim
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        whole = (2 * torch.rand(self._rank, inputs, generator=generator) - 1) / inputs**0.5
        adapter.linear_in.weight.copy_(whole.chunk(ranks.size, dim)[ranks.rank])


def _kind(name: str) -> str | None:
    kind = next((kind for kind, ends in TARGETS.items() if name.endswith(ends)), None)
    return "experts" if kind and ".experts." in name else kind
