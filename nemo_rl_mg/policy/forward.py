"""Micro-batches through Megatron's schedule, from tokens to scores."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, reduce_from_tensor_model_parallel_region
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters
from nemo_rl_mg.kernels import Scores, token_logprobs
from nemo_rl_mg.models.value_head import ValueHead
from nemo_rl_mg.policy.microbatch import Microbatch
from nemo_rl_mg.policy.routers import Routers
from nemo_rl_mg.progress import mark_progress

# From a micro-batch's scores: the loss to differentiate, and anything else to hand back.
Finish = Callable[[Scores, Batch], tuple[Tensor, Any]]


def run_schedule(
    chunks: list[Any], routers: Routers, microbatches: list[Microbatch], finish: Finish, scoring: dict[str, Any]
) -> list[Any]:
    """What `finish` handed back for each micro-batch, on the last stage. Goes backward too if gradients are enabled.

    `scoring` holds the options of `token_logprobs`.
    """

    def forward_step(queue: Iterator[Microbatch], chunk: Any) -> tuple[Any, Callable[[Scores], Any]]:
        microbatch = next(queue)
        mark_progress()

        def loss(scores: Scores) -> tuple[Tensor, Tensor, Any]:
            value, result = finish(scores, microbatch.batch)
            return (
                value,
                torch.zeros((), dtype=torch.int),
                result,
            )  # a count for Megatron to divide by, which is not used

        packing = {} if microbatch.packing is None else {"packed_seq_params": microbatch.packing}
        head = partial(_score, microbatch, scoring)
        with routers.watching(microbatch):
            return chunk(microbatch.tokens, microbatch.positions, None, output_processor=head, **packing), loss

    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(microbatches) for _ in chunks],
        model=chunks,
        num_microbatches=len(microbatches),
        # Stages tell each other their shapes, so these two only have to divide evenly.
        seq_length=microbatches[0].tokens.shape[1] * parallel_state.get_context_parallel_world_size(),
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )
    return list(results)


def _score(
    microbatch: Microbatch,
    scoring: dict[str, Any],
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    **_: object,
) -> Scores:
    """Stands in for the output layer. Every rank of the last stage gets the scores of all the response tokens."""
    wait_for_parameters(output_layer)
    if output_layer.sequence_parallel:
        # The kernel sums the gradient over the ranks, for the scored tokens alone.
        hidden_states = gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
    hidden, batch = hidden_states.flatten(0, 1)[microbatch.scored], microbatch.batch
    if isinstance(output_layer, ValueHead):
        scores = Scores(values := output_layer(hidden), torch.zeros_like(values, dtype=torch.bool))
    else:
        weight = output_layer.weight if output_weight is None else output_weight
        ids: dict[str, Any] = {name: batch[name][microbatch.slots] for name in ("kept_ids", "top_ids") if name in batch}
        group = parallel_state.get_tensor_model_parallel_group()
        scores = token_logprobs(hidden, weight, microbatch.targets, group=group, **ids | scoring)
    if parallel_state.get_context_parallel_world_size() == 1:
        return scores

    def whole(values: Tensor) -> Tensor:
        """Each rank then computes the same loss, and its gradient flows back to that rank's own tokens."""
        spread = values.new_zeros(batch.response_tokens, *values.shape[1:])
        spread = spread.index_put((microbatch.slots,), values)
        return reduce_from_tensor_model_parallel_region(spread, parallel_state.get_context_parallel_group())

    return scores.map(whole)
