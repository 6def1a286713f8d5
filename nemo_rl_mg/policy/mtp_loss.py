"""The loss of the multi-token prediction layer. Its inputs and its head are detached, so only that layer learns."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn
from torch.nn import functional as F

from nemo_rl_mg.kernels import token_logprobs
from nemo_rl_mg.models.model import Model
from nemo_rl_mg.policy.messages import ScoringOptions
from nemo_rl_mg.policy.microbatch import Microbatch

LAYER_INPUTS = ("attention_mask", "rotary_pos_emb", "packed_seq_params")


class MtpLoss:
    """The cross-entropy of each response token, drafted two places before it, with the policy loss's own weights."""

    def __init__(self, model: Model, temperature: float, device: torch.device) -> None:
        self._chunks = model.chunks
        self._scoring = ScoringOptions(temperature=temperature, vocab_size=model.shape.vocab_size)
        self._embedding: Tensor | None = None  # [V / TP, H], on the last stage during an update
        self._layer_inputs: dict[str, Any] = {}
        self._sum = torch.zeros((), device=device)
        if self._chunks[-1].post_process:
            self._chunks[-1].decoder.register_forward_pre_hook(self._remember_layer_inputs, with_kwargs=True)

    def start_update(self) -> None:
        """The first pipeline stage sends its embedding to the last, so the parameter sync must have finished."""
        self._sum.zero_()
        first, last = self._chunks[0], self._chunks[-1]
        if first.pre_process and last.post_process:
            self._embedding = first.embedding.word_embeddings.weight
        elif first.pre_process:
            dist.send(
                first.embedding.word_embeddings.weight.detach(), parallel_state.get_pipeline_model_parallel_last_rank()
            )
        elif last.post_process:
            self._embedding = torch.empty_like(last.output_layer.weight)
            dist.recv(self._embedding, parallel_state.get_pipeline_model_parallel_first_rank())

    def finish_update(self) -> dict[str, float]:
        self._embedding = None
        self._layer_inputs = {}
        dist.all_reduce(self._sum)
        return {"mtp_loss": self._sum.item() / parallel_state.get_tensor_model_parallel_world_size()}

    def __call__(self, microbatch: Microbatch, hidden: Tensor, head: Tensor) -> Tensor:
        """hidden [T / TP, B, H] and head [V / TP, H] are the policy's."""
        drafts = microbatch.drafts
        assert drafts is not None
        group = parallel_state.get_tensor_model_parallel_group()
        hidden = self._chunks[-1].draft(self._embed(drafts.next_tokens), hidden.detach(), **self._layer_inputs)
        if group.size() > 1:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        scores = token_logprobs(
            hidden.flatten(0, 1).index_select(0, drafts.scored),
            head.detach(),
            drafts.targets,
            group=group,
            **self._scoring,
        )
        loss = -(scores.logprobs * drafts.loss_weights).sum()
        self._sum += loss.detach()
        return loss

    @torch.no_grad()
    def _embed(self, tokens: Tensor) -> Tensor:
        """[T, B] -> [T / TP, B, H]. Each tensor-parallel rank has a stretch of the vocabulary."""
        assert self._embedding is not None
        own_rows = len(self._embedding)
        rows = tokens - parallel_state.get_tensor_model_parallel_rank() * own_rows
        is_own = (rows >= 0) & (rows < own_rows)
        embeddings = F.embedding(rows.where(is_own, 0), self._embedding) * is_own[..., None]
        return reduce_scatter_to_sequence_parallel_region(embeddings)

    def _remember_layer_inputs(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer_inputs = {name: kwargs.get(name) for name in LAYER_INPUTS}
