"""Megatron's FSDP: each data-parallel rank keeps a flat slice of every weight, gradient and moment."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from torch import Tensor

from nemo_rl_mg.compat import megatron_adam
from nemo_rl_mg.compat.megatron_adam import local, new_moments
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy.optimizer import Optimizer, StateDict
from nemo_rl_mg.policy.shares import share_of


class ShardedOptimizer(Optimizer):
    """Its checkpoints have the same whole tensors as any layout's."""

    def __init__(self, model: Model, recipe: ResolvedRecipe, device: torch.device) -> None:
        super().__init__(model, recipe, device)
        self.finish_parameter_sync()
        if model.is_hollow:
            model.import_weights(self.shard_of)
            self._copy_weights_to_masters()

    def step(self) -> dict[str, float]:
        metrics = super().step()
        self.finish_parameter_sync()
        return metrics

    def finish_parameter_sync(self) -> None:
        """Let go of every gathered weight. FSDP would keep the embeddings."""
        self._fsdp.synchronize_param_gather()
        self._fsdp.all_gather_pipeline.reset(preserve_non_fsdp_units=False)
        # This gathers nothing. It gives the modules their own parameters back, in the place of the optimizer's
        # DTensors, which the bridge would take for tensors that need no gather from the tensor-parallel ranks.
        self._fsdp.start_param_sync()

    def read(self, parameter: Tensor) -> Tensor:
        if parameter not in self._masters:  # a module's buffer, which FSDP leaves whole
            return parameter
        return self._whole(parameter, self._slice(parameter))

    def shard_of(self, parameter: Tensor) -> tuple[Tensor, int]:
        """This rank's stretch of the flattened parameter, which may be empty, and where in it that starts."""
        if parameter not in self._masters:
            return parameter.view(-1), 0
        return self._slice(parameter).view(-1), self._masters[parameter].megatron_fsdp_slice.start

    def weights(self, trained: bool = False) -> list[Tensor]:
        groups = self._buffers.parameter_groups
        return [group.model_weight_buffer.data for group in groups if group.requires_grad or not trained]

    def gradients(self) -> list[Tensor]:
        return [group.main_grad_buffer.data for group in self._buffers.parameter_groups if group.main_grad_buffer]

    def checkpoint_share(self) -> StateDict:
        shares = []
        whole = {}  # the modules' buffers
        for name, entry in self._entries.items():
            parameter = entry.data
            if parameter in self._masters:
                values, start = self.shard_of(parameter)
                state = self._optimizer_state(parameter) if parameter.requires_grad else {}
                shares += share_of(entry, start, values, state)
            else:
                whole[name] = entry
        return {"shares": shares, "whole": whole}

    def finish_load(self, loaded: StateDict) -> None:
        for name, values in loaded.get("whole", {}).items():
            self._entries[name].data.copy_(values)

    @torch.no_grad()
    def _copy_weights_to_masters(self) -> None:
        for parameter, master in self._masters.items():
            if parameter.requires_grad:  # a frozen one has no float32 copy
                local(master).view(-1).copy_(self._slice(parameter))

    def _optimizer_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """This rank's slices of the master weight and the moments, by Megatron's names for them."""
        master = self._masters[parameter]
        state = self.parts[0].optimizer.state
        if not state[master]:  # it has not stepped yet
            state[master] = new_moments(master, self._device)
        slices = {"param": local(master), **state[master]}
        return {kind: values.detach().view(-1) for kind, values in slices.items()}

    def _weight_buffer(self, parameter: Tensor) -> Any:
        group_number = self._buffers.param_to_param_group[parameter]
        return self._buffers.parameter_groups[group_number].model_weight_buffer

    def _group(self, parameter: Tensor) -> dist.ProcessGroup:
        return self._weight_buffer(parameter).data_parallel_group

    def _slice(self, parameter: Tensor) -> Tensor:
        buffer = self._weight_buffer(parameter)
        return buffer.get_item(buffer.param_idx[parameter], only_shard=True)

    def _whole(self, parameter: Tensor, local_slice: Tensor) -> Tensor:
        """The slices are uneven, and many are empty, so they are summed and not gathered."""
        whole = torch.zeros(parameter.numel(), dtype=local_slice.dtype, device=self._device)
        whole[self._masters[parameter].megatron_fsdp_slice] = local_slice.detach().flatten()
        dist.all_reduce(whole, group=self._group(parameter))
        return whole.view(parameter.shape)

    def _wrap(self, model: Model, device: torch.device) -> list[Any]:
        """The model's one chunk on the device, in Megatron's FSDP."""
        (chunk,) = model.chunks
        self._device = device
        megatron_adam.install(always=True)  # whose moments are plain slices
        for parameter in chunk.to(device).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        self._entries = model.sharded_weights()[0]  # while the parameters are plain tensors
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
        self._fsdp = wrapped.module
        self._buffers = wrapped.param_and_grad_buffer
        # From each of the model's parameters to the optimizer's float32 one, of which this rank has a slice.
        self._masters = {master.orig_param: master for _, master in self._buffers.optimizer_named_parameters}
        return [wrapped]
