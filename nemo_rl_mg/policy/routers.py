"""The routers of MoE layers: replaying the generator's choices, the experts' load, and the loss that evens it out."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor

from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy.microbatch import Microbatch


class Routers:
    """A layer's auxiliary loss is E × Σ (an expert's share of the routes) × (its mean score), over the whole update.

    Megatron's own is taken over one micro-batch on one rank, so its gradient would depend on the layout.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self.modules = [
            module for chunk in model.chunks for module in chunk.modules() if isinstance(module, TopKRouter)
        ]
        self.experts = model.config.num_moe_experts if model.shape.experts else 0
        self._sums = torch.zeros(2, model.shape.layers, self.experts, dtype=torch.float64, device=device)
        self._loss_weights: Tensor | None = None
        self._current: Microbatch | None = None
        self._recomputed: dict[Any, deque[Microbatch]] = defaultdict(deque)
        for router in self.modules:
            router.register_forward_pre_hook(self._before_routing)
            router.register_forward_hook(self._after_routing)

    @contextmanager
    def watching(self, microbatch: Microbatch) -> Iterator[None]:
        self._current = microbatch
        try:
            yield
        finally:
            self._current = None

    def reset(self, aux_loss_coef: float = 0.0) -> None:
        """Start a pass. An auxiliary loss needs the routes, so it must follow a pass over the same micro-batches."""
        self._loss_weights = None
        if aux_loss_coef and self.experts:
            routes, scores = self._totals()
            shares, tokens = routes / routes.sum(1, keepdim=True), scores.sum(1, keepdim=True)
            self._loss_weights = (aux_loss_coef * self.experts * shares / tokens).nan_to_num().float()
        self._sums.zero_()
        self._recomputed.clear()

    def metrics(self) -> dict[str, float]:
        if not self.experts:
            return {}
        routes, scores = self._totals()
        if not (has_experts := routes.sum(1) > 0).any():
            return {}
        load, scores = routes[has_experts] / routes[has_experts].mean(1, keepdim=True), scores[has_experts]
        return {
            "expert_load_max": load.max().item(),
            "expert_load_min": load.min().item(),
            "idle_expert_share": (load == 0).double().mean().item(),
            "router_aux_loss": (load * scores / scores.sum(1, keepdim=True)).sum().item(),
        }

    def _totals(self) -> Tensor:
        """[routes | scores, layers, experts]. No two ranks have the same token in the same layer."""
        totals = self._sums.clone()
        torch.distributed.all_reduce(totals)
        return totals

    def _before_routing(self, router: Any, inputs: tuple[Tensor, ...]) -> None:
        # Outside a forward pass, the layer is being recomputed. That goes through the micro-batches in the same order.
        self._routing = microbatch = self._current or self._recomputed[router].popleft()
        if self._current:
            self._recomputed[router].append(microbatch)
        if replay := router.router_replay:
            replay.set_router_replay_action(None if microbatch.routes is None else RouterReplayAction.REPLAY_FORWARD)
            if microbatch.routes is not None:
                replay.target_topk_idx = own_tokens(microbatch.routes[:, :, router.layer_number - 1]).long()

    def _after_routing(
        self, router: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        probabilities, is_routed = output
        counts = own_tokens(self._routing.counts)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._loss_weights is not None):
            logits = router.gating(inputs[0]).flatten(0, -2).float()
            scores = logits.softmax(1) if router.score_function == "softmax" else logits.sigmoid()
            scores = counts @ (scores / scores.sum(1, keepdim=True))
        if self._current:
            self._sums[:, router.layer_number - 1] += torch.stack([counts @ is_routed.float(), scores.detach()])
        if self._loss_weights is not None and scores.requires_grad:
            probabilities = MoEAuxLossAutoScaler.apply(
                probabilities, scores @ self._loss_weights[router.layer_number - 1]
            )
        return probabilities, is_routed


def own_tokens(values: Tensor) -> Tensor:
    """[T, B, ...] -> [T / TP × B, ...]: those that sequence parallelism gives this rank."""
    shares = values.chunk(parallel_state.get_tensor_model_parallel_world_size())
    return shares[parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)
