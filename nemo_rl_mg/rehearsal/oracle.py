"""A step's samples, scored again by plain `transformers`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp
from nemo_rl_mg.config import Recipe, Sampling
from nemo_rl_mg.trainer.directory import read_metrics


def gap(recipe: Recipe, step: int, models: list[Path]) -> float:
    """How far the step's log-probs are from those of the models, which are the folders of each version so far.

    The worst tenth is left out: rounding can move a token across the edge of the top-k or top-p set.
    """
    run, gaps = Path(recipe.output.dir), []
    rows = [json.loads(line) for line in (run / f"rollouts/step_{step:06}.jsonl").read_text().splitlines()]
    if not recipe.generates:  # there is only the trainer's mean
        return abs(read_metrics(run)[-1]["train/loss"] + _logprobs(models[-1], rows, recipe.generation).mean().item())
    sampled, versions = (torch.tensor([one for row in rows for one in row[name]]) for name in ("logprobs", "versions"))
    for version, folder in enumerate(models):
        gaps.append((_logprobs(folder, rows, recipe.generation) - sampled)[versions == version])
    return torch.cat(gaps).abs().clamp(max=100).quantile(0.9).item()


@torch.no_grad()
def _logprobs(folder: Path, rows: list[dict[str, Any]], sampling: Sampling) -> Tensor:
    model, parts = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    lift_time_step_clamp(model)
    for row in rows:
        ids = torch.tensor(row["response_ids"])
        tokens = torch.cat([torch.tensor(row["prompt_ids"]), ids[:-1]])
        logits = model(tokens[None], use_cache=False, logits_to_keep=len(ids)).logits[0]
        logprobs = _filtered(logits, sampling).log_softmax(1).gather(1, ids[:, None])[:, 0]
        parts.append(logprobs[torch.tensor(row.get("is_sampled", [True] * len(ids)))])
    return torch.cat(parts)


def _filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = logits / sampling.temperature
    if sampling.top_k:
        logits = transformers.TopKLogitsWarper(sampling.top_k)(None, logits)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, logits) if sampling.top_p < 1 else logits
