"""Megatron's DDP, distributed optimizer and learning-rate schedule, around a model."""

import math
import sys
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.models.dist_utils import prepare_existing_model_chunks_for_distributed_training
from torch import Tensor

from nemo_rl_mg.compat import megatron_adam
from nemo_rl_mg.compat.megatron_adam import local
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.experts import Read
from nemo_rl_mg.models.model import Model, checkpoint_metadata
from nemo_rl_mg.policy.host_state import HostState


class Optimizer:
    """Each data-parallel rank has all the weights, and a share of the optimizer's state."""

    read: Read | None = None  # how an export gets a parameter's values, where the parameter does not hold them

    def __init__(self, model: Model, recipe: ResolvedRecipe, device: torch.device) -> None:
        self.model, self.options, self.updates_per_step = model, recipe.optimizer, recipe.train.updates_per_step
        self.overlaps = recipe.parallel.overlap_communication and recipe.data_parallel * recipe.parallel.context > 1
        self.chunks = self._wrap(model, device)
        # Without a count of tokens, so that it does not divide by one.
        model.config.finalize_model_grads_func = lambda chunks, _, **more: finalize_model_grads(chunks, None, **more)
        config = OptimizerConfig(
            lr=self.options.lr,
            min_lr=self.options.min_lr,
            adam_beta1=self.options.beta1,
            adam_beta2=self.options.beta2,
            adam_eps=self.options.eps,
            weight_decay=self.options.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=self.overlaps,
        )
        if self.options.on_host:
            megatron_adam.install(always=True)  # Transformer Engine's has no CPU kernel
        self.megatron = get_megatron_optimizer(config, self.chunks)
        self.parts = [
            part for part in getattr(self.megatron, "chained_optimizers", [self.megatron]) if not part.is_stub_optimizer
        ]
        self._host = HostState(self.parts, device) if self.options.on_host else None
        self.updates = 0  # counts those that were skipped too
        self._is_gathered = True
        steps = recipe.train.steps - recipe.algorithm.critic_warmup_steps
        warmup = self.options.warmup_steps * self.updates_per_step
        self._schedule = OptimizerParamScheduler(
            self.megatron,
            init_lr=self.options.warmup_start_lr,
            max_lr=self.options.lr,
            min_lr=self.options.min_lr,
            lr_warmup_steps=warmup,
            lr_decay_steps=max(steps * self.updates_per_step, warmup + 1),
            lr_decay_style=self.options.schedule,
            start_wd=self.options.weight_decay,
            end_wd=self.options.weight_decay,
            wd_incr_steps=sys.maxsize,
            wd_incr_style="constant",
        )

    def zero_gradients(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()

    @torch.no_grad()
    def step(self) -> dict[str, float]:
        """Megatron's own step, except that it leaves the weights alone if the gradient is not finite."""
        self._schedule.step(self.updates - self._schedule.num_steps)
        self.updates += 1
        with self._host.gradients_on_device() if self._host else nullcontext():
            self.megatron.prepare_grads()
            is_finite = math.isfinite(norm := self.megatron.get_grad_norm())
            for part in self.parts:
                if is_finite and self.options.max_grad_norm and part.get_parameters():
                    clip_grad_by_total_norm_fp32(part.get_parameters(), self.options.max_grad_norm, norm)
        if is_finite:
            self.megatron.step_with_ready_grads()
        if self._host:
            self.megatron.zero_grad()
        self._is_gathered = not self.overlaps
        return {"grad_norm": float(norm), "lr": self._schedule.get_lr({}), "skipped_updates": float(not is_finite)}

    def finish_parameter_sync(self) -> None:
        """Before the weights are read or replaced: after a step, a rank has only its own share of the new ones."""
        if not self._is_gathered:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        self._is_gathered = True

    def weights(self, trained: bool = False) -> list[Tensor]:
        """The tensors in which this rank keeps them."""
        return [one for chunk in self.model.chunks for one in chunk.parameters() if one.requires_grad or not trained]

    def gradients(self) -> list[Tensor]:
        return [weight.main_grad for weight in self.weights(trained=True)]  # type: ignore[attr-defined]

    def state(self) -> list[Tensor]:
        """The float32 weights, and the moments."""
        masters = [local(master) for part in self.parts for master in part.get_parameters()]
        return masters + [
            one for part in self.parts for moments in part.optimizer.state.values() for one in moments.values()
        ]

    def to_save(self, is_loading: bool) -> dict[str, Any]:
        """This rank's part of a checkpoint."""
        weights, state = self.model.sharded_weights(), {}
        for index, part in enumerate(self.parts):
            if not part.optimizer.state:  # it has not stepped yet
                part.load_state_dict(part.state_dict())
                for moments in part.optimizer.state.values():
                    for moment in moments.values():
                        moment.zero_()
            state[index] = part.sharded_param_state_fully_reshardable(weights, is_loading, checkpoint_metadata())
        return {"model": weights, "optimizer": state}

    def restore(self, loaded: dict[str, Any]) -> None:
        self.model.restore(loaded["model"])
        for index, part in enumerate(self.parts):
            part.load_parameter_state_from_fully_reshardable(loaded["optimizer"][index])

    def _wrap(self, model: Model, device: torch.device) -> list[Any]:
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=self.overlaps,
            overlap_param_gather=self.overlaps,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        chunks = prepare_existing_model_chunks_for_distributed_training(
            model.chunks, model.config, groups, ddp, mixed_precision_wrapper=None, device=device
        )
        if self.overlaps:
            model.config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
        return list(chunks)
