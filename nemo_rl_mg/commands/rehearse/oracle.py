"""A step's samples, scored again by plain `transformers` in float32."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp, without_gpu_kernels
from nemo_rl_mg.config import Recipe, Sampling
from nemo_rl_mg.trainer.directory import read_metrics

# How far rounding may move a logit, as a share of the largest, and a set's probability.
ROUNDING = {"float32": 1e-4, "bfloat16": 2**-6}
IMPOSSIBLE = 100.0  # the gap of a token that could not have been sampled


@dataclass(frozen=True)
class Comparison:
    gaps: Tensor  # of each token that was compared
    left_out: int = 0  # tokens so near the edge of their top-k or top-p set that rounding decides if they are in it


def load(folder: Path) -> Any:
    with without_gpu_kernels():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    lift_time_step_clamp(model)
    return model


def compare(recipe: Recipe, step: int, models: list[Path]) -> Comparison:
    """The step's log-probs, with those of the models, which are the folders of each version so far."""
    run = Path(recipe.output.dir)
    rows = [json.loads(line) for line in (run / f"rollouts/step_{step:06}.jsonl").read_text().splitlines()]
    if not recipe.generates:  # there is only the trainer's mean
        logits, ids = _logits(models[-1], rows)
        loss = torch.nn.functional.cross_entropy(logits, ids)
        return Comparison((loss - read_metrics(run)[-1]["train/loss"]).abs()[None])
    sampled, versions = (torch.tensor([one for row in rows for one in row[name]]) for name in ("logprobs", "versions"))
    parts = []
    for version, folder in enumerate(models):
        if (own := versions == version).any():
            logits, ids = _logits(folder, rows)
            parts.append(compare_tokens(logits[own], ids[own], sampled[own], recipe.generation, recipe.model.dtype))
    return Comparison(torch.cat([part.gaps for part in parts]), sum(part.left_out for part in parts))


def compare_tokens(logits: Tensor, ids: Tensor, logprobs: Tensor, sampling: Sampling, dtype: str) -> Comparison:
    """logits [T, V], and the ids [T] that were sampled from them with these log-probs.

    Other tokens at the set's edge change the normaliser, so a log-prob may be anywhere between what the narrowest set
    gives it and what the widest does. Without top-k and top-p those are the same.
    """
    logits = logits.double() / sampling.temperature
    ranked = logits.sort(descending=True).values
    own = logits.gather(1, ids[:, None])
    narrow, wide = (_kept(ranked, sampling, slack) for slack in (-ROUNDING[dtype], ROUNDING[dtype]))
    log_sums = ranked.logcumsumexp(1)
    highest, lowest = (own - log_sums.gather(1, count - 1) for count in (narrow, wide))
    gaps = (logprobs[:, None] - logprobs[:, None].double().clamp(lowest, highest)).abs()
    is_inside, may_be_inside = (own >= ranked.gather(1, count - 1) for count in (narrow, wide))
    is_at_edge = may_be_inside & ~is_inside
    return Comparison(gaps.where(may_be_inside, IMPOSSIBLE)[~is_at_edge].float(), int(is_at_edge.sum()))


def _kept(ranked: Tensor, sampling: Sampling, slack: float) -> Tensor:
    """[T, 1]: how many of the ranked logits are kept, if rounding widens the set by this much, or narrows it."""
    size = ranked.shape[1]
    margin = slack * ranked.abs().amax(1, keepdim=True)

    def moved(count: Tensor) -> Tensor:
        # Widening takes in those near the last that is kept. Narrowing gives up those near the first that is not.
        edge = ranked.gather(1, count - 1 if slack > 0 else count.clamp(max=size - 1))
        return (ranked >= edge - margin).sum(1, keepdim=True).clamp(min=1).where(count < size, count)

    count = moved(torch.full((len(ranked), 1), min(sampling.top_k or size, size)))
    if sampling.top_p < 1:
        is_in_top_k = torch.arange(size) < count
        probabilities = ranked.masked_fill(~is_in_top_k, -torch.inf).softmax(1)
        is_in_top_p = is_in_top_k & (probabilities.cumsum(1) - probabilities < sampling.top_p + slack)
        count = moved(is_in_top_p.sum(1, keepdim=True).clamp(min=1)).minimum(count)
    return count


@torch.no_grad()
def _logits(folder: Path, rows: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
    """For each token that is trained, and its id."""
    model, logits, targets = load(folder), [], []
    for row in rows:
        ids = torch.tensor(row["response_ids"])
        is_sampled = torch.tensor(row.get("is_sampled", [True] * len(ids)))
        tokens = torch.cat([torch.tensor(row["prompt_ids"]), ids[:-1]])
        logits.append(model(tokens[None], use_cache=False, logits_to_keep=len(ids)).logits[0][is_sampled])
        targets.append(ids[is_sampled])
    return torch.cat(logits), torch.cat(targets)
