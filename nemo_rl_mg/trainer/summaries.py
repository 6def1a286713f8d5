"""Samples, as metrics and as the lines of a rollouts file."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.generation.samples import Sample

log = logging.getLogger(__name__)

SAMPLED_GROUPS = 4


def means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def usable(samples: list[Sample], recipe: Recipe) -> list[Sample]:
    """Those that have a reward. Too many failures end the run."""
    failures = [sample.failure for sample in samples if sample.failure]
    scored = [sample for sample in samples if sample.reward is not None]
    if failures and (not scored or len(failures) > recipe.scoring.max_failure_share * len(samples)):
        raise RunError(f"{len(failures)} of {len(samples)} samples could not be scored. {failures[0].strip()}")
    if not scored:
        raise RunError(f"The reward gave None for all {len(samples)} samples." if samples else "No episode ended.")
    if failures:
        first, last = failures[0].partition("Traceback")[0], failures[0].strip().splitlines()[-1]
        log.warning(
            "%d of %d samples are left out. %s", len(failures), len(samples), first + last * (first != failures[0])
        )
    return scored


def sample_metrics(samples: list[Sample], scored: list[Sample]) -> dict[str, float]:
    rows = (
        {
            "reward": sample.reward or 0.0,
            "response_length": sum(len(completion.ids) for completion in sample.completions),
            "prompt_length": sample.starts[0],
            "truncated_share": not sample.finished,
            "turns": len(sample.completions),
        }
        | prefixed("reward", sample.metrics)
        for sample in scored
    )
    failed = sum(sample.failure is not None for sample in samples)
    return means(rows) | {
        "samples": len(scored),
        "failed_samples": failed,
        "skipped_samples": len(samples) - len(scored) - failed,
    }


def update_metrics(batch: Batch, updates: list[dict[str, float]]) -> dict[str, float]:
    totals = {name: sum(update[name] for update in updates) for name in ("computed_tokens", "flops", "scored_samples")}
    of_batch = {
        "tokens_saved_share": 1 - totals["computed_tokens"] / (len(batch.tokens) - len(batch)),
        "staleness_mean": batch["lags"].double().mean().item(),
        "staleness_max": batch["lags"].max().item(),
    }
    return means(updates) | totals | of_batch


def speed_metrics(
    batch: Batch, flops: float, seconds: dict[str, float], recipe: Recipe, peak: float | None
) -> dict[str, float]:
    rate = flops / seconds["training"] / recipe.trainer_ranks
    return {
        "tokens_per_second_per_device": len(batch.tokens) / seconds["total_step_time"] / recipe.devices,
        "update_flops_per_second_per_device": rate,
    } | ({"mfu": rate / peak} if peak else {})


def validation_metrics(groups: list[list[Sample]], recipe: Recipe) -> dict[str, float]:
    samples, k = [sample for group in groups for sample in group], recipe.validation.samples_per_prompt
    rows = []
    for group in groups:
        if rewards := [sample.reward for sample in group if sample.reward is not None]:
            row = {f"mean@{k}": fmean(rewards), f"pass@{k}": max(rewards) >= recipe.validation.pass_reward}
            source = group[0].prompt.example.source
            rows.append(row | (prefixed(source, row) if source else {}))
    return sample_metrics(samples, usable(samples, recipe)) | means(rows)


def rollout_rows(samples: list[Sample], batch: Batch, chat: Chat, everything: bool) -> list[dict[str, Any]]:
    """`batch` has those of the samples that have a reward."""
    advantages = iter(batch.mean_by_sequence(batch["advantages"].double()).tolist())
    groups = list(dict.fromkeys(sample.prompt.position for sample in samples))
    last, rows = groups[-1] if everything else groups[:SAMPLED_GROUPS][-1], []
    for sample in samples:
        advantage = None if sample.reward is None else next(advantages)
        if sample.prompt.position <= last and sample.completions:
            prompt, response = sample.tokens[: sample.starts[0]], sample.tokens[sample.starts[0] :]
            row = {
                "group": sample.prompt.position,
                "prompt": chat.tokenizer.decode(prompt.tolist()),
                "response": chat.decode(response, markup=len(sample.completions) > 1),
                "reward": sample.reward,
                "advantage": advantage,
                "finished": sample.finished,
                "prompt_ids": prompt.tolist(),
                "response_ids": response.tolist(),
                "logprobs": sample.joined("logprobs").tolist(),
                "versions": sample.joined("versions").tolist(),
            }
            row |= {"is_sampled": sample.is_response[len(prompt) :].tolist()} if len(sample.completions) > 1 else {}
            rows.append(row | ({"failure": sample.failure} if sample.failure else {}))
    return rows
