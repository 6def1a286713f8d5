"""Megatron's FSDP: each data-parallel rank keeps a flat slice of every weight, gradient and moment."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from torch import Tensor

from nemo_rl_mg.compat import megatron_adam
from nemo_rl_mg.compat.megatron_adam import local, new_moments
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy.optimizer import Optimizer

Saved = dict[str, Any]


class ShardedOptimizer(Optimizer):
    """Its checkpoints have the same whole tensors as any layout's. The ranks take turns to write and read them."""

    def step(self) -> dict[str, float]:
        metrics = super().step()
        self.finish_parameter_sync()
        return metrics

    def finish_parameter_sync(self) -> None:
        """Let go of every gathered weight. FSDP would keep the embeddings."""
        self._fsdp.synchronize_param_gather()
        self._fsdp.all_gather_pipeline.reset(preserve_non_fsdp_units=False)

    def read(self, parameter: Tensor) -> Tensor:
        return self._whole(parameter, self._slice(parameter)) if parameter in self._masters else parameter

    def weights(self, trained: bool = False) -> list[Tensor]:
        groups = self._buffers.parameter_groups
        return [group.model_weight_buffer.data for group in groups if group.requires_grad or not trained]

    def gradients(self) -> list[Tensor]:
        return [group.main_grad_buffer.data for group in self._buffers.parameter_groups if group.main_grad_buffer]

    def to_save(self, is_loading: bool) -> Saved:
        saved: Saved = {"buffers": {name: part for name, part in self._parts.items() if part.data not in self._masters}}
        for label, key, part, piece, owner in self._pieces():
            is_mine = owner == self._group(part.data).rank()
            whole = None if is_loading else self._whole(part.data, piece)
            if is_mine:
                data = torch.empty(part.data.shape, dtype=piece.dtype) if whole is None else whole.cpu()
                dtype = {"dtype": piece.dtype} if isinstance(part, ShardedTensor) else {}
                saved[label] = replace(part, key=key, data=data, replica_id=(0, 0, 0), **dtype)
        return saved

    def restore(self, loaded: Saved) -> None:
        for name, tensor in loaded.get("buffers", {}).items():
            self._parts[name].data.copy_(tensor)
        for label, _, part, piece, owner in self._pieces():
            whole = torch.empty(part.data.numel(), dtype=piece.dtype, device=self._device)
            if label in loaded:
                whole.copy_(loaded[label].flatten())
            dist.broadcast(whole, group=self._group(part.data), group_src=owner)
            piece.copy_(whole[self._masters[part.data].megatron_fsdp_slice].view_as(piece))

    def _pieces(self) -> list[tuple[str, str, Any, Tensor, int]]:
        """Of each saved tensor: a name, its key, its parameter's entry, this rank's slice, and whose turn it is."""
        pieces, state = [], self.parts[0].optimizer.state if self.parts else {}
        for turn, (name, part) in enumerate(item for item in self._parts.items() if item[1].data in self._masters):
            master, slices = self._masters[part.data], {"": self._slice(part.data)}
            if part.data.requires_grad:
                state[master] = state[master] or new_moments(master, self._device)
                slices |= {
                    f"optimizer.state.{kind}.": one for kind, one in ({"param": local(master)} | state[master]).items()
                }
            owner = turn % self._group(part.data).size()
            pieces += [(prefix + name, prefix + part.key, part, piece, owner) for prefix, piece in slices.items()]
        return pieces

    def _weight_buffer(self, parameter: Tensor) -> Any:
        return self._buffers.parameter_groups[self._buffers.param_to_param_group[parameter]].model_weight_buffer

    def _group(self, parameter: Tensor) -> Any:
        return self._weight_buffer(parameter).data_parallel_group

    def _slice(self, parameter: Tensor) -> Tensor:
        buffer = self._weight_buffer(parameter)
        return buffer.get_item(buffer.param_idx[parameter], only_shard=True)

    def _whole(self, parameter: Tensor, piece: Tensor) -> Tensor:
        """The slices are uneven, and many are empty, so they are summed and not gathered."""
        whole = torch.zeros(parameter.numel(), dtype=piece.dtype, device=self._device)
        whole[self._masters[parameter].megatron_fsdp_slice] = piece.detach().flatten()
        dist.all_reduce(whole, group=self._group(parameter))
        return whole.view(parameter.shape)

    def _wrap(self, model: Model, device: torch.device) -> list[Any]:
        (chunk,), self._device = model.chunks, device
        megatron_adam.install(always=True)  # whose moments are plain slices
        for parameter in chunk.to(device).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        self._parts = model.sharded_weights()[0]  # while the parameters are plain tensors
        config = DistributedDataParallelConfig(
            use_megatron_fsdp=True,
            data_parallel_sharding_strategy="optim_grads_params",
            use_distributed_optimizer=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            megatron_fsdp_main_grads_dtype=torch.float32,
            fsdp_all_gather_in_start_param_sync=False,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        wrapped = FullyShardedDataParallel(model.config, config, chunk, device=device, pg_collection=groups)
        model.config.no_sync_func = wrapped.no_sync
        self._fsdp, self._buffers = wrapped.module, wrapped.param_and_grad_buffer
        self._masters = {master.orig_param: master for _, master in self._buffers.optimizer_named_parameters}
        return [wrapped]
