"""Megatron's DDP, distributed optimizer and learning-rate schedule, around a model."""

import itertools
import math
import sys
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.models.dist_utils import prepare_existing_model_chunks_for_distributed_training
from torch import Tensor, nn

from nemo_rl_mg.compat import megatron_adam
from nemo_rl_mg.compat.megatron_adam import local
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.models.placements import whole_shard
from nemo_rl_mg.policy.host_state import HostState
from nemo_rl_mg.policy.shares import Entry, share_of

StateDict = dict[str, Any]  # Megatron's nested mapping, of sharded tensors or of their loaded values


class Optimizer:
    """Ranks that have the same weights each have a share of their optimizer state."""

    def __init__(self, model: Model, recipe: ResolvedRecipe, device: torch.device) -> None:
        self.model = model
        self.options = recipe.optimizer
        self._trains_mtp = recipe.model.train_mtp
        replicas = recipe.data_parallel * recipe.parallel.context
        self.overlaps = recipe.parallel.overlap_communication and replicas > 1
        self.chunks = self._wrap(model, device)
        model.config.finalize_model_grads_func = _finalize_gradients

        self.megatron = self._build_megatron_optimizer()
        # Megatron chains one for the dense weights and one for the experts. A stub has nothing to train.
        chained = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self.parts = [part for part in chained if not part.is_stub_optimizer]
        self._host = HostState(self.parts, device) if self.options.on_host else None
        self._schedule = self._build_schedule(recipe)
        self.updates = 0  # counts those that were skipped too
        self._is_gathered = True

    def zero_gradients(self) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.megatron.zero_grad()

    @torch.no_grad()
    def step(self) -> dict[str, float]:
        """Megatron's own step, except that it leaves the weights alone if the gradient is not finite."""
        # The schedule follows from `updates`, which a loaded checkpoint may have changed.
        self._schedule.step(self.updates - self._schedule.num_steps)
        self.updates += 1

        with self._host.gradients_on_device() if self._host else nullcontext():
            self.megatron.prepare_grads()
            norm = self.megatron.get_grad_norm()
            # The draft layer's gradient has a norm of its own, so that it never changes how the policy's is clipped.
            norms = {None: norm} | (self.megatron._compute_grad_norms_by_group() if self._trains_mtp else {})
            is_finite = all(map(math.isfinite, norms.values()))
            if is_finite and self.options.max_grad_norm:
                self._clip_gradients(norms)
        if is_finite:
            self.megatron.step_with_ready_grads()
        if self._host:
            self.megatron.zero_grad()  # frees the gradients' copies on the host
        self._is_gathered = not self.overlaps  # with overlap, the next forward pass gathers the new weights
        return {
            "grad_norm": float(norm),
            "lr": self._schedule.get_lr({}),
            "skipped_updates": 0.0 if is_finite else 1.0,
        }

    def finish_parameter_sync(self) -> None:
        """Before the weights are read or replaced: after a step, a rank has only its own share of the new ones."""
        if not self._is_gathered:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        self._is_gathered = True

    def read(self, parameter: Tensor) -> Tensor:
        """Its values. Under FSDP it does not hold them, and all its data-parallel ranks must ask together."""
        return parameter

    def shard_of(self, parameter: Tensor) -> tuple[Tensor, int]:
        """This rank's stretch of the flattened parameter, and where in it that starts."""
        return whole_shard(parameter)

    def weights(self, trained: bool = False) -> list[Tensor]:
        """The tensors in which this rank keeps them. With `trained`, not the frozen ones."""
        weights = []
        for chunk in self.model.chunks:
            weights += [weight for weight in chunk.parameters() if weight.requires_grad or not trained]
        return weights

    def gradients(self) -> list[Tensor]:
        return [weight.main_grad for weight in self.weights(trained=True)]  # type: ignore[attr-defined]

    def state(self) -> list[Tensor]:
        """The float32 weights, and the moments."""
        masters = []
        moments = []
        for part in self.parts:
            masters += [local(master) for master in part.get_parameters()]
            for of_parameter in part.optimizer.state.values():
                moments += of_parameter.values()
        return masters + moments

    def adam_steps(self) -> int:
        """The count for Adam's bias correction. Unlike `updates`, it leaves out those that were skipped."""
        steps = 0
        for part in self.parts:
            for group in part.param_groups:
                steps = max(steps, int(group.get("step", 0)))
        return steps

    def set_adam_steps(self, steps: int) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["step"] = steps

    def forget_updates(self) -> None:
        """Adam and the schedule start afresh, on the weights as they are."""
        for part in self.parts:
            _zero_moments(part)
        self.set_adam_steps(0)
        self.updates = 0

    def checkpoint_share(self) -> StateDict:
        """Views of this rank's share of a checkpoint, for a save to copy or a load to fill.

        Under "shares" is what it owns of each trained weight and its state. The rest, such as a frozen router, is small
        and whole.
        """
        trained = set(self.weights(trained=True))
        entries = {}
        whole: dict[int, dict[str, Entry]] = defaultdict(dict)
        for index, of_chunk in self.model.sharded_weights().items():
            for name, entry in of_chunk.items():
                if entry.data in trained:
                    entries[entry.data] = entry
                else:
                    whole[index][name] = entry

        shares = []
        for part in self.parts:
            if not part.optimizer.state:  # it has not stepped yet
                _allocate_moments(part)
            for weight in part.model_param_gbuf_map:  # those of which this rank owns a stretch
                stretch = part._get_model_param_range_map(weight)["param"]
                values = weight.detach().view(-1)[stretch.start : stretch.end]
                state = part._get_main_param_and_optimizer_states(weight)
                state.pop("step", None)  # the manifest has the count
                shares += share_of(entries[weight], stretch.start, values, state)
        return {"shares": shares, "whole": dict(whole)}

    def finish_load(self, loaded: StateDict) -> None:
        """After `checkpoint_share` has been filled. As after a step, the ranks gather each other's weights."""
        self.model.restore(loaded.get("whole", {}))
        self._is_gathered = False
        self.finish_parameter_sync()

    def _clip_gradients(self, norms: dict[str | None, float]) -> None:
        """`norms` are by Megatron's `grad_norm_group`."""
        for part, (group, norm) in itertools.product(self.parts, norms.items()):
            parameters = [one for one in part.get_parameters() if getattr(one, "grad_norm_group", None) == group]
            if parameters:
                clip_grad_by_total_norm_fp32(parameters, self.options.max_grad_norm, norm)

    def _build_megatron_optimizer(self) -> MegatronOptimizer:
        config = OptimizerConfig(
            lr=self.options.lr,
            min_lr=self.options.min_lr,
            adam_beta1=self.options.beta1,
            adam_beta2=self.options.beta2,
            adam_eps=self.options.eps,
            weight_decay=self.options.weight_decay,
            bf16=self.model.config.bf16,
            params_dtype=self.model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=self.overlaps,
        )
        if self.options.on_host:
            megatron_adam.install(always=True)  # Transformer Engine's has no CPU kernel
        return get_megatron_optimizer(config, self.chunks)

    def _build_schedule(self, recipe: ResolvedRecipe) -> OptimizerParamScheduler:
        """A recipe counts in steps of the loop, and Megatron's schedule in updates."""
        steps = recipe.train.steps - recipe.algorithm.critic_warmup_steps
        total_updates = steps * recipe.train.updates_per_step
        warmup_updates = self.options.warmup_steps * recipe.train.updates_per_step
        return OptimizerParamScheduler(
            self.megatron,
            init_lr=self.options.warmup_start_lr,
            max_lr=self.options.lr,
            min_lr=self.options.min_lr,
            lr_warmup_steps=warmup_updates,
            lr_decay_steps=max(total_updates, warmup_updates + 1),  # Megatron wants it to outlast the warm-up
            lr_decay_style=self.options.schedule,
            start_wd=self.options.weight_decay,
            end_wd=self.options.weight_decay,
            wd_incr_steps=sys.maxsize,
            wd_incr_style="constant",
        )

    def _wrap(self, model: Model, device: torch.device) -> list[Any]:
        """The model's chunks on the device, each in Megatron's DDP."""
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


def _finalize_gradients(chunks: list[nn.Module], token_count: Tensor | None, **options: object) -> None:
    """Megatron's, without the count of tokens, so that it does not divide by it: the loss has its own weights.

    With `calculate_per_token_loss`, which models/options.py sets, that would be Megatron's only division.
    """
    finalize_model_grads(chunks, None, **options)


def _allocate_moments(part: MegatronOptimizer) -> None:
    """Megatron makes room for them when it loads a state, but does not zero it."""
    part.load_state_dict(part.state_dict())
    _zero_moments(part)


def _zero_moments(part: MegatronOptimizer) -> None:
    for moments in part.optimizer.state.values():
        for moment in moments.values():
            moment.zero_()
