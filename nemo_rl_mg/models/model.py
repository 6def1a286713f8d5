"""This rank's part of a Hugging Face model, as Megatron modules."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from nemo_rl_mg.compat.bridge_mappings import follows_its_mappings
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.models import importing
from nemo_rl_mg.models.bridging import conversion_tasks, open_bridge
from nemo_rl_mg.models.building import build_chunks
from nemo_rl_mg.models.held_weights import HeldWeights
from nemo_rl_mg.models.hollow import hollow_parameters
from nemo_rl_mg.models.lora import Adapters
from nemo_rl_mg.models.mtp import PREFIX as MTP_PREFIX
from nemo_rl_mg.models.mtp import MtpLayer
from nemo_rl_mg.models.placements import ShardOf, is_exported, place_parameters, whole_shard, without_padding
from nemo_rl_mg.models.portable.sparse_attention import Indexer
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.models.value_head import replace_output_layer

Read = Callable[[Tensor], Tensor]  # what to export in a parameter's place, in the same shape


class Model:
    """Needs `runtime.prepare` before this module is imported, and `runtime.parallel_state` while it lives."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self._device = torch.device(recipe.cluster.device)
        self.source = Source(recipe.model, recipe.has_mtp)
        self.shape = self.source.config.shape
        self.bridge = open_bridge(self.source.config, self.source)
        self.hf_config = self.bridge.hf_pretrained.config.get_text_config()
        # FSDP shards a hollow model, and only then is it imported. A family that imports in a way of its own needs
        # whole parameters for that.
        self.is_hollow = recipe.parallel.fully_sharded and follows_its_mappings(self.bridge._model_bridge)
        with hollow_parameters() if self.is_hollow else nullcontext():
            self.chunks = build_chunks(self.bridge, recipe, self.source.config)
        self.config = self.chunks[0].config
        self.adapters: Adapters | None = None

        # A task maps one of Megatron's parameters to its plain tensors.
        self._tasks = conversion_tasks(self.bridge, self.chunks, self.source.family, self.source.mtp_names)
        self.placements = place_parameters(self.bridge, self._tasks, self.shape.vocab_size)
        self._replaced: set[str] = set()  # the folder's names for an output layer that a value head has replaced

    def import_weights(self, shard_of: ShardOf = whole_shard) -> None:
        """Read this rank's slices of the folder's weights. Any that is missing, extra or misshapen is an error."""
        stored = {name: view.shape for name, view in self.source.views.items() if name not in self._replaced}
        shapes = {name: info.shape for name, info in self.placements.tensors.items()}
        for name, tensor in self._gather_in_stage(read=lambda weight: torch.empty_like(weight, device=self._device)):
            shapes[name] = tuple(tensor.shape)
        importing.check_shapes(shapes, stored, self.source.folder, self._device)

        family_bridge = self.bridge._model_bridge
        if not follows_its_mappings(family_bridge):
            self.bridge.load_hf_weights(self.chunks)
            return
        importing.read_slices(self.placements, self.source, shard_of, self._recipe.generation.bucket_bytes)
        importing.convert_gathered(self.bridge, self.placements, shard_of)
        # This copies tied embeddings to the last pipeline stage. It also reads Mamba's parameters, for a cache that
        # only inference uses, and under FSDP they have no memory.
        if not self.is_hollow:
            family_bridge.finalize_hf_import(self.chunks)

    def set_trainable_parameters(self, role: Role = "policy") -> None:
        """Also adds what the folder does not have: adapters, and a value head."""
        is_trained_role = role != "teacher"
        for chunk in self.chunks:
            chunk.requires_grad_(is_trained_role)
        self._freeze(Indexer)  # it only chooses, so no gradient reaches it
        if not self._recipe.model.train_mtp:
            self._freeze(MtpLayer)
        if self._recipe.model.freeze_router:
            self._freeze(TopKRouter)
        if role == "critic":
            self._forget_output_layer()
        if self._recipe.model.lora and is_trained_role:
            self.adapters = Adapters(self.chunks, self._tasks, self.placements, self._recipe)
        if role == "critic":  # after the adapters, which would freeze the value head too
            for chunk in self.chunks:
                replace_output_layer(chunk)

    def held_weights(self, shard_of: ShardOf = whole_shard, read: Read | None = None) -> HeldWeights:
        """This rank's slices of the folder's tensors. Every rank must call it. `read` gathers one of FSDP's."""
        read = read or _as_it_is
        # A tensor that is no plain slice is gathered now, and waits on one of its stage's ranks.
        stage_ranks = dist.get_world_size() // self._recipe.parallel.pipeline
        kept = {}
        for name, tensor in self._gather_in_stage(read):
            if zlib.crc32(name.encode()) % stage_ranks == dist.get_rank() % stage_ranks:
                kept[name] = tensor.contiguous()
        factors = self.adapters.local_factors(read) if self.adapters else {}
        return HeldWeights(self.placements, shard_of, kept, factors)

    def export_weights(self, read: Read | None = None) -> Iterator[tuple[str, Tensor]]:
        """The bridge's own export, which is slow: each whole tensor in turn, on every rank, with adapters merged."""
        read = read or _as_it_is
        if self.adapters:
            read = partial(self.adapters.merged, read=read)
        return self._export(self._tasks, read)

    def sharded_weights(self) -> dict[int, dict[str, ShardedTensor | ShardedTensorFactory]]:
        """For a checkpoint, by chunk and name. With LoRA, only those that learn, and a draft layer only if it does.

        Tensors alone: Megatron would add objects that belong to one layout, or to Transformer Engine.
        """
        by_chunk = {}
        for index, chunk in enumerate(self.chunks):
            tensors = {}
            for name, part in chunk.sharded_state_dict(metadata=checkpoint_metadata()).items():
                is_tensor = isinstance(part, ShardedTensor | ShardedTensorFactory)
                is_frozen_draft = name.startswith(MTP_PREFIX) and not self._recipe.model.train_mtp
                if is_tensor and not is_frozen_draft and (self.adapters is None or part.data.requires_grad):
                    tensors[name] = part
            by_chunk[index] = tensors
        return by_chunk

    @torch.no_grad()
    def restore(self, loaded: dict[int, dict[str, Tensor]]) -> None:
        """From what a checkpoint gives for `sharded_weights`."""
        for index, chunk in enumerate(self.chunks):
            state = chunk.state_dict(keep_vars=True)
            for name, tensor in loaded.get(index, {}).items():
                state[name].copy_(tensor)

    def _freeze(self, kind: type[nn.Module]) -> None:
        for chunk in self.chunks:
            for module in chunk.modules():
                if isinstance(module, kind):
                    module.requires_grad_(False)

    def _forget_output_layer(self) -> None:
        kept = []
        for task in self._tasks:
            if "output_layer" in task.global_param_name:
                self._replaced.update(task.hf_param_names)
            else:
                kept.append(task)
        self._tasks = kept
        self.placements = place_parameters(self.bridge, self._tasks, self.shape.vocab_size)

    def _gather_in_stage(self, read: Read) -> Iterator[tuple[str, Tensor]]:
        """The whole tensors of this pipeline stage that are no plain slices. Each of its ranks must read to the end."""
        if self.placements.gathered:
            with MegatronParamMapping.skip_pp_broadcast():
                yield from self._export(self.placements.gathered, read)

    def _export(self, tasks: list[WeightConversionTask], read: Read) -> Iterator[tuple[str, Tensor]]:
        # One at a time, since `read` may copy each weight. A task without one is of another pipeline stage.
        reading = (
            task if task.param_weight is None else replace(task, param_weight=read(task.param_weight)) for task in tasks
        )
        weights = self.bridge.export_hf_weights(
            self.chunks, show_progress=False, conversion_tasks=reading, merge_adapter_weights=False
        )
        for name, tensor in weights:
            if is_exported(name, self.hf_config):
                yield name, without_padding(name, tensor, self.shape.vocab_size).detach()


def _as_it_is(parameter: Tensor) -> Tensor:
    return parameter


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
        "distrib_optim_sharding_type": "fully_reshardable",
    }
