"""Samples, as metrics and as the lines of a rollouts file."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.rollout.samples import Sample

log = logging.getLogger(__name__)

SAMPLED_GROUPS = 4
TOTALS = ("computed_tokens", "flops", "scored_samples")

Metrics = dict[str, float]


def means(rows: Iterable[Metrics]) -> Metrics:
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def usable(samples: list[Sample], recipe: ResolvedRecipe) -> list[Sample]:
    """Those that have a reward, if there is one. Too many failures end the run."""
    if samples and not recipe.has_rewards:
        return samples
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


def sample_metrics(samples: list[Sample], scored: list[Sample]) -> Metrics:
    rows = (
        {
            "response_length": sum(len(completion.ids) for completion in sample.completions),
            "prompt_length": sample.starts[0],
            "truncated_share": not sample.finished,
            "turns": len(sample.completions),
        }
        | ({} if sample.reward is None else {"reward": sample.reward})
        | prefixed("reward", sample.metrics)
        for sample in scored
    )
    failed = sum(sample.failure is not None for sample in samples)
    return means(rows) | {
        "samples": len(scored),
        "failed_samples": failed,
        "skipped_samples": len(samples) - len(scored) - failed,
    }


def update_metrics(batch: Batch, updates: list[Metrics], critic_updates: list[Metrics]) -> Metrics:
    metrics = means(map(mismatch.summarise, updates)) | {name: sum(one[name] for one in updates) for name in TOTALS}
    metrics["tokens_saved_share"] = 1 - metrics["computed_tokens"] / (len(batch.tokens) - len(batch))
    if "lags" in batch:
        metrics |= {"staleness_mean": batch["lags"].double().mean().item(), "staleness_max": batch["lags"].max().item()}
    if critic_updates:
        unexplained = (batch["returns"] - batch["values"]).var(correction=0) / batch["returns"].var(correction=0).clamp(
            min=1e-8
        )
        critic = {name: value for name, value in means(critic_updates).items() if name not in TOTALS}
        metrics |= prefixed("critic", critic | {"explained_variance": 1 - unexplained.item()})
    return metrics


def speed_metrics(batch: Batch, flops: float, seconds: Metrics, recipe: ResolvedRecipe, peak: float | None) -> Metrics:
    rate = flops / seconds["training"] / recipe.trainer_ranks
    return {
        "tokens_per_second_per_device": len(batch.tokens) / seconds["total_step_time"] / recipe.devices,
        "update_flops_per_second_per_device": rate,
    } | ({"mfu": rate / peak} if peak else {})


def group_metrics(groups: list[list[Sample]], recipe: ResolvedRecipe) -> Metrics:
    k, rows = recipe.validation.samples_per_prompt, []
    for group in groups:
        if rewards := [sample.reward for sample in group if sample.reward is not None]:
            row = {f"mean@{k}": fmean(rewards), f"pass@{k}": max(rewards) >= recipe.validation.pass_reward}
            source = group[0].prompt.example.source
            rows.append(row | (prefixed(source, row) if source else {}))
    return means(rows)


def rollout_rows(samples: list[Sample], batch: Batch, chat: Chat, everything: bool) -> list[dict[str, Any]]:
    """`batch` has those of the samples that have a reward."""
    advantages = iter(batch.mean_by_sequence(batch["advantages"].double()).tolist() if "advantages" in batch else [])
    groups = list(dict.fromkeys(sample.prompt.position for sample in samples))
    last, rows = groups[-1] if everything else groups[:SAMPLED_GROUPS][-1], []
    for sample in samples:
        advantage = None if sample.reward is None else next(advantages, None)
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
            }
            row |= {name: sample.joined(name).tolist() for name in ("logprobs", "versions") if "lags" in batch}
            row |= {"is_sampled": sample.is_response[len(prompt) :].tolist()} if len(sample.completions) > 1 else {}
            rows.append(row | ({"failure": sample.failure} if sample.failure else {}))
    return rows
