"""A step's samples, scored again by plain `transformers` in float32.

There are T sampled tokens, and V tokens in the vocabulary.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels
from nemo_rl_mg.config import Recipe, Sampling
from nemo_rl_mg.trainer.directory import read_metrics

Sample = dict[str, Any]  # a line of a rollouts file

# How far rounding may move a logit, as a share of the largest, and a set's probability.
ROUNDING = {"float32": 1e-4, "bfloat16": 2**-6}
IMPOSSIBLE = 100.0  # the gap of a token that could not have been sampled


@dataclass(frozen=True)
class Comparison:
    gaps: Tensor  # of each token that was compared
    left_out: int = 0  # tokens so near the edge of their top-k or top-p set that rounding decides if they are in it


def load(folder: Path) -> "transformers.PreTrainedModel":
    with without_gpu_kernels():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lift_time_step_clamp(model)
    return model


def compare(recipe: Recipe, step: int, models: list[Path]) -> Comparison:
    """The step's log-probs, with those of the models, which are the folders of each version so far."""
    run = Path(recipe.output.dir)
    lines = (run / f"rollouts/step_{step:06}.jsonl").read_text().splitlines()
    samples = [json.loads(line) for line in lines]
    if not recipe.generates:
        return _compare_loss(run, samples, models[-1])

    logprobs = _concatenate(samples, "logprobs")
    versions = _concatenate(samples, "versions")
    gaps = []
    left_out = 0
    for version, folder in enumerate(models):
        is_own = versions == version
        if not is_own.any():
            continue
        logits, ids = _logits(folder, samples)
        part = compare_tokens(logits[is_own], ids[is_own], logprobs[is_own], recipe.generation, recipe.model.dtype)
        gaps.append(part.gaps)
        left_out += part.left_out
    return Comparison(torch.cat(gaps), left_out)


def _compare_loss(run: Path, samples: list[Sample], model: Path) -> Comparison:
    """SFT records no token's log-prob, so the one gap is that of the trainer's mean."""
    logits, ids = _logits(model, samples)
    trainer_loss = read_metrics(run)[-1]["train/loss"]
    gap = (F.cross_entropy(logits, ids) - trainer_loss).abs()
    return Comparison(gap[None])


def _concatenate(samples: list[Sample], field: str) -> Tensor:
    """[T]"""
    values = []
    for sample in samples:
        values.extend(sample[field])
    return torch.tensor(values)


def compare_tokens(logits: Tensor, ids: Tensor, logprobs: Tensor, sampling: Sampling, dtype: str) -> Comparison:
    """logits [T, V], and the ids [T] that were sampled from them with these log-probs.

    Other tokens at the set's edge change the normaliser, so a log-prob may be anywhere between what the narrowest set
    gives it and what the widest does. Without top-k and top-p those are the same.

    With top-k 2 and the logits [2, 1, 0.999999, 0], the narrowest set has the first token and the widest has three. So
    the first is compared, the next two are at the edge and are left out, and the last is impossible.
    """
    logits = logits.double() / sampling.temperature
    sorted_logits = logits.sort(descending=True).values
    sampled_logit = logits.gather(1, ids[:, None])
    # A set is always the first so many of the sorted logits, so its last column stands for it.
    narrow_last = _kept_set_size(sorted_logits, sampling, slack=-ROUNDING[dtype]) - 1
    wide_last = _kept_set_size(sorted_logits, sampling, slack=ROUNDING[dtype]) - 1

    log_normalisers = sorted_logits.logcumsumexp(1)
    highest_logprob = sampled_logit - log_normalisers.gather(1, narrow_last)
    lowest_logprob = sampled_logit - log_normalisers.gather(1, wide_last)
    reported = logprobs[:, None].double()
    gaps = (reported - reported.clamp(lowest_logprob, highest_logprob)).abs()

    is_in_narrow_set = sampled_logit >= sorted_logits.gather(1, narrow_last)
    is_in_wide_set = sampled_logit >= sorted_logits.gather(1, wide_last)
    is_at_edge = is_in_wide_set & ~is_in_narrow_set
    gaps = torch.where(is_in_wide_set, gaps, IMPOSSIBLE)
    return Comparison(gaps[~is_at_edge].float(), left_out=int(is_at_edge.sum()))


def _kept_set_size(sorted_logits: Tensor, sampling: Sampling, slack: float) -> Tensor:
    """[T, V] -> [T, 1]: how many tokens are kept, if rounding widens the set by `slack`, or narrows it below 0."""
    tokens, vocabulary = sorted_logits.shape
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    top_k_size = _move_edge(sorted_logits, torch.full((tokens, 1), top_k), slack)
    if sampling.top_p == 1:
        return top_k_size

    # Top-p is a share of what top-k has left. It keeps a token while those before it hold less than that share.
    is_in_top_k = torch.arange(vocabulary) < top_k_size
    probabilities = sorted_logits.masked_fill(~is_in_top_k, -torch.inf).softmax(1)
    probability_before = probabilities.cumsum(1) - probabilities
    is_in_top_p = is_in_top_k & (probability_before < sampling.top_p + slack)
    top_p_size = is_in_top_p.sum(1, keepdim=True).clamp(min=1)
    return torch.minimum(_move_edge(sorted_logits, top_p_size, slack), top_k_size)


def _move_edge(sorted_logits: Tensor, set_size: Tensor, slack: float) -> Tensor:
    """[T, 1] -> [T, 1]: the sets' sizes, once rounding may have swapped the tokens on the two sides of the edge."""
    vocabulary = sorted_logits.shape[1]
    margin = abs(slack) * sorted_logits.abs().amax(1, keepdim=True)
    if slack > 0:  # take in those near the last that is kept
        last_kept = sorted_logits.gather(1, set_size - 1)
        threshold = last_kept - margin
    else:  # give up those near the first that is not
        first_dropped = sorted_logits.gather(1, set_size.clamp(max=vocabulary - 1))
        threshold = first_dropped + margin
    moved_size = (sorted_logits >= threshold).sum(1, keepdim=True).clamp(min=1)
    has_edge = set_size < vocabulary
    return torch.where(has_edge, moved_size, set_size)


@torch.no_grad()
def _logits(folder: Path, samples: list[Sample]) -> tuple[Tensor, Tensor]:
    """[T, V] and [T]: the logits that each token was sampled from, and its id."""
    model = load(folder)
    logits = []
    ids = []
    for sample in samples:
        prompt = torch.tensor(sample["prompt_ids"])
        response = torch.tensor(sample["response_ids"])
        # Only an episode of several turns has this, since its response holds the environment's tokens too.
        is_sampled = torch.tensor(sample.get("is_sampled", [True] * len(response)))
        # A position's logits are for the next token, so the last token is no input.
        inputs = torch.cat([prompt, response[:-1]])
        output = model(inputs[None], use_cache=False, logits_to_keep=len(response))
        logits.append(output.logits[0][is_sampled])
        ids.append(response[is_sampled])
    return torch.cat(logits), torch.cat(ids)
