"""A step's samples, scored again by plain `transformers`."""

import json
from pathlib import Path

import torch
import transformers
from torch import Tensor

from nemo_rl_mg.compat.transformers_mamba import lift_time_step_clamp
from nemo_rl_mg.config import Sampling


@torch.no_grad()
def gap(rollouts: Path, models: list[Path], sampling: Sampling) -> float:
    """How far the sampled log-probs are from those of the model of their version. Each is a folder.

    The worst tenth is left out: rounding can move a token across the edge of the top-k or top-p set.
    """
    rows = [json.loads(line) for line in rollouts.read_text().splitlines()]
    gaps = []
    for version, folder in enumerate(models):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        lift_time_step_clamp(model)
        for row in rows:
            ids = torch.tensor(row["response_ids"])
            tokens = torch.cat([torch.tensor(row["prompt_ids"]), ids[:-1]])
            logits = model(tokens[None], use_cache=False, logits_to_keep=len(ids)).logits[0]
            logprobs = _filtered(logits, sampling).log_softmax(1).gather(1, ids[:, None])[:, 0]
            sampled = logprobs[torch.tensor(row.get("is_sampled", [True] * len(ids)))]
            gaps.append((sampled - torch.tensor(row["logprobs"]))[torch.tensor(row["versions"]) == version])
    return torch.cat(gaps).abs().clamp(max=100).quantile(0.9).item()


def _filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = logits / sampling.temperature
    if sampling.top_k:
        logits = transformers.TopKLogitsWarper(sampling.top_k)(None, logits)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, logits) if sampling.top_p < 1 else logits
