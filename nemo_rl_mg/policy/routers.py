"""The routers of MoE layers: replaying the generator's choices, the experts' load, and what evens it out."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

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
        self.modules: list[TopKRouter] = []
        for chunk in model.chunks:
            self.modules += [module for module in chunk.decoder.modules() if isinstance(module, TopKRouter)]
        self.experts = model.config.num_moe_experts if model.shape.experts else 0
        # [2, layers, experts]: over this rank's tokens in this pass, each expert's routes and its summed scores.
        self._sums = torch.zeros(2, model.shape.layers, self.experts, dtype=torch.float64, device=device)
        self._loss_weights: Tensor | None = None  # [layers, experts]: the loss is their product with the summed scores
        self._current: Microbatch | None = None  # only during a forward pass
        self._routing: Microbatch | None = None  # that a router is at, in a forward pass or its recomputation
        self._awaiting_recompute: dict[TopKRouter, deque[Microbatch]] = defaultdict(deque)
        self._device = device
        self._routes: dict[Microbatch, Tensor] = {}  # each [T, B, this rank's routers, top-k]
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
            route_shares = routes / routes.sum(1, keepdim=True)
            tokens = scores.sum(1, keepdim=True)  # a token's scores sum to 1
            weights = aux_loss_coef * self.experts * route_shares / tokens
            self._loss_weights = weights.nan_to_num().float()  # a dense layer's are 0 / 0
        self._sums.zero_()

    def load_routes(self, microbatches: list[Microbatch]) -> None:
        """Those of this rank's layers go to the device before a pass. During it, each copy would stall the device."""
        if not any(router.router_replay is not None for router in self.modules):
            return
        layers = [router.layer_number - 1 for router in self.modules]
        dtype = torch.uint8 if self.experts <= 256 else torch.int16
        for microbatch in microbatches:
            if microbatch.routes is not None:
                self._routes[microbatch] = microbatch.routes.of_layers(layers).to(dtype).to(self._device)

    def release_microbatches(self) -> None:
        """At a pass's end. Their routes are large, and would stay on the device while a colocated engine needs it."""
        self._routes.clear()
        self._awaiting_recompute.clear()
        self._routing = None
        for router in self.modules:
            if router.router_replay is not None:
                router.router_replay.target_topk_idx = None

    def biases(self) -> list[Tensor]:
        return [router.expert_bias for router in self.modules]

    @torch.no_grad()
    def update_biases(self, rate: float) -> None:
        """DeepSeek-V3's balancing, by the last pass. Megatron's own counts padding, and a shared prompt only once."""
        routes, _ = self._totals()
        directions = (routes.sum(1, keepdim=True) - routes * self.experts).sign()  # of whole numbers, so exact
        for router in self.modules:
            router.expert_bias += rate * directions[router.layer_number - 1].float()

    def metrics(self) -> dict[str, float]:
        if not self.experts:
            return {}
        routes, scores = self._totals()
        is_moe_layer = routes.sum(1) > 0
        if not is_moe_layer.any():
            return {}
        routes = routes[is_moe_layer]
        scores = scores[is_moe_layer]
        load = routes / routes.mean(1, keepdim=True)  # 1 if it is even
        return {
            "expert_load_max": load.max().item(),
            "expert_load_min": load.min().item(),
            "idle_expert_share": (load == 0).double().mean().item(),
            "router_aux_loss": (load * scores / scores.sum(1, keepdim=True)).sum().item(),
        }

    def _totals(self) -> Tensor:
        """`_sums` over all ranks. No two ranks have the same token in the same layer."""
        totals = self._sums.clone()
        torch.distributed.all_reduce(totals)
        return totals

    def _before_routing(self, router: TopKRouter, inputs: tuple[Tensor, ...]) -> None:
        # Outside a forward pass, the layer is being recomputed. That goes through the micro-batches in the same order.
        if self._current is None:
            self._routing = self._awaiting_recompute[router].popleft()
        else:
            self._routing = self._current
            self._awaiting_recompute[router].append(self._current)

        replay = router.router_replay
        if replay is None:
            return
        routes = self._routes.get(self._routing)
        if routes is None:
            replay.set_router_replay_action(None)
        else:
            replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
            replay.target_topk_idx = own_tokens(routes[:, :, self.modules.index(router)]).long()

    def _after_routing(
        self, router: TopKRouter, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Both outputs are [tokens, experts]."""
        assert self._routing is not None
        probabilities, is_routed = output
        layer = router.layer_number - 1
        # Padding counts for nothing, and a shared prompt's token once for each of its sequences.
        counts = own_tokens(self._routing.counts)

        # The router gives the scores of only the chosen experts, so all of them are computed again.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._loss_weights is not None):
            logits = router.gating(inputs[0]).flatten(0, -2).float()
            scores = logits.softmax(1) if router.score_function == "softmax" else logits.sigmoid()
            score_sums = counts @ (scores / scores.sum(1, keepdim=True))

        if self._current is not None:  # a recomputed layer has been counted
            route_counts = counts @ is_routed.float()
            self._sums[:, layer] += torch.stack([route_counts, score_sums.detach()])
        if self._loss_weights is not None and score_sums.requires_grad:
            aux_loss = score_sums @ self._loss_weights[layer]
            # The probabilities stay as they are, and their backward pass starts that of the loss.
            probabilities = MoEAuxLossAutoScaler.apply(probabilities, aux_loss)
        return probabilities, is_routed


def own_tokens(values: Tensor) -> Tensor:
    """[T, B, ...] -> [T / TP × B, ...]: those that sequence parallelism gives this rank."""
    shares = values.chunk(parallel_state.get_tensor_model_parallel_world_size())
    return shares[parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)
