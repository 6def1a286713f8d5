"""Micro-batches through Megatron's schedule, from tokens to a policy's scores or a critic's values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, reduce_from_tensor_model_parallel_region
from torch import Tensor, nn

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters
from nemo_rl_mg.kernels import token_logprobs
from nemo_rl_mg.models.value_head import ValueHead
from nemo_rl_mg.policy.messages import ScoringOptions
from nemo_rl_mg.policy.microbatch import Microbatch
from nemo_rl_mg.policy.mtp_loss import MtpLoss
from nemo_rl_mg.policy.routers import Routers
from nemo_rl_mg.progress import mark_progress
from nemo_rl_mg.scores import CriticValues, Scores

Output = Scores | CriticValues
# From a micro-batch's output: the loss to differentiate, and anything else to hand back.
type LossFunction[Result] = Callable[[Output, Batch], tuple[Tensor, Result]]


def run_schedule[Result](
    chunks: list[nn.Module],
    routers: Routers,
    microbatches: list[Microbatch],
    loss_function: LossFunction[Result],
    scoring: ScoringOptions,
    mtp_loss: MtpLoss | None = None,
) -> list[Result]:
    """What `loss_function` handed back for each micro-batch, or nothing before the last pipeline stage.

    Goes backward too if gradients are enabled.
    """
    mtp_losses: dict[Microbatch, Tensor] = {}  # from a micro-batch's forward pass, until its loss

    def process_output(
        microbatch: Microbatch, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: object
    ) -> Output:
        """Stands in for the output layer. `output_weight` is the embedding's, if the two are tied."""
        wait_for_parameters(output_layer)
        weight = output_layer.weight if output_weight is None else output_weight
        if mtp_loss:
            mtp_losses[microbatch] = mtp_loss(microbatch, hidden_states, weight)
        return _output_of(microbatch, scoring, hidden_states, output_layer, weight)

    def megatron_loss(microbatch: Microbatch, output: Output) -> tuple[Tensor, Tensor, Result]:
        loss, result = loss_function(output, microbatch.batch)
        if mtp_loss:
            loss = loss + mtp_losses.pop(microbatch)
        token_count = torch.zeros((), dtype=torch.int)  # for Megatron to divide by, which is not used
        return loss, token_count, result

    def forward_step(queue: Iterator[Microbatch], chunk: nn.Module) -> tuple[Tensor | Output, Callable[..., object]]:
        """Gives hidden states for the next stage, or the last stage's output. Only that stage calls the loss."""
        microbatch = next(queue)
        mark_progress()
        options: dict[str, object] = {"output_processor": partial(process_output, microbatch)}
        if microbatch.packed_seq_params is not None:
            options["packed_seq_params"] = microbatch.packed_seq_params
        attention_mask = None  # causal
        with routers.watching(microbatch):
            output = chunk(microbatch.tokens, microbatch.positions, attention_mask, **options)
        return output, partial(megatron_loss, microbatch)

    routers.load_routes(microbatches)
    forward_backward = get_forward_backward_func()
    results = forward_backward(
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


def _output_of(
    microbatch: Microbatch, scoring: ScoringOptions, hidden_states: Tensor, output_layer: Any, weight: Tensor
) -> Output:
    """Every rank of the last stage gets the output for all the response tokens. `hidden_states` is [T, B, H]."""
    if output_layer.sequence_parallel:
        # The kernel sums the gradient over the ranks, for the scored tokens alone.
        hidden_states = gather_from_sequence_parallel_region(hidden_states, tensor_parallel_output_grad=False)
    # A shared token is scored several times. On a CPU, plain indexing would add up its gradients in no fixed order.
    hidden = hidden_states.flatten(0, 1).index_select(0, microbatch.scored)

    output: Output
    if isinstance(output_layer, ValueHead):
        output = CriticValues(output_layer(hidden))
    else:
        output = _score(microbatch, scoring, hidden, weight)

    if parallel_state.get_context_parallel_world_size() == 1:
        return output
    return output.map(partial(_join_context_ranks, microbatch))


def _score(microbatch: Microbatch, scoring: ScoringOptions, hidden: Tensor, weight: Tensor) -> Scores:
    batch = microbatch.batch
    options: ScoringOptions = {}
    if microbatch.kept_ids is not None:
        options["kept_ids"] = microbatch.kept_ids
    if "top_ids" in batch:
        options["top_ids"] = batch["top_ids"][microbatch.response_indices]
    options.update(scoring)
    group = parallel_state.get_tensor_model_parallel_group()
    return token_logprobs(hidden, weight, microbatch.targets, group=group, **options)


def _join_context_ranks(microbatch: Microbatch, local: Tensor) -> Tensor:
    """[r, ...] -> [R, ...]: each context-parallel rank fills in its own tokens among zeros, and these are summed.

    Each rank then computes the same loss, and its gradient flows back to that rank's own tokens.
    """
    joined = local.new_zeros(microbatch.batch.response_tokens, *local.shape[1:])
    joined = joined.index_put((microbatch.response_indices,), local)
    return reduce_from_tensor_model_parallel_region(joined, parallel_state.get_context_parallel_group())
