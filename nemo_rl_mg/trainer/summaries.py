"""Samples and updates, as metrics."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.rollout.samples import Sample

log = logging.getLogger(__name__)

TOTALS = ("computed_tokens", "flops", "scored_samples")  # summed over a step's updates. The rest are averaged.
BY_SOURCE = ("reward", "samples", "failed_samples", "response_length", "truncated_share", "calls", "branches")

Metrics = dict[str, float]


def means(rows: Iterable[Metrics]) -> Metrics:
    """Each over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def usable(samples: list[Sample], recipe: ResolvedRecipe, filtered: Sequence[Sample] = ()) -> list[Sample]:
    """Those that have a reward, if the recipe gives any. Too many failures end the run.

    Those that dynamic sampling has `filtered` count too, since a group whose rewards failed looks like a uniform one.
    """
    if not samples:
        raise RunError("No episode ended.")
    if not recipe.has_rewards:
        return samples
    rewarded = [sample for sample in samples if sample.reward is not None]
    drawn = [*samples, *filtered]
    _check_failures(drawn, recipe.scoring.max_failure_share if rewarded else 0)
    if filtered:
        # It draws until enough groups succeed, which thins failures out. So the step's own prompts must pass alone too.
        positions = sorted({sample.prompt.position for sample in drawn})
        first_round = set(positions[: recipe.train.prompts_per_step])
        own = [sample for sample in drawn if sample.prompt.position in first_round]
        _check_failures(own, recipe.scoring.max_failure_share)
    failures = [sample.failure for sample in drawn if sample.failure]
    if failures:
        log.warning("%d of %d samples are left out. %s", len(failures), len(drawn), without_traceback(failures[0]))
    if not rewarded:
        raise RunError(f"The reward gave None for all {len(samples)} samples.")
    return rewarded


def _check_failures(samples: list[Sample], allowed_share: float) -> None:
    failures = [sample.failure for sample in samples if sample.failure]
    if len(failures) > allowed_share * len(samples):
        raise RunError(f"{len(failures)} of {len(samples)} samples could not be scored. {failures[0].strip()}")


def without_traceback(failure: str) -> str:
    """But for the traceback's last line, which names the error."""
    opening, has_traceback, traceback = failure.partition("Traceback")
    if not has_traceback:
        return failure
    return opening + (has_traceback + traceback).strip().splitlines()[-1]


def sample_metrics(samples: list[Sample], rewarded: list[Sample]) -> Metrics:
    """Over all of them, and for each data source."""
    metrics = _of_samples(samples, rewarded)
    rewarded_by_source = _by_source(rewarded)
    for source, of_source in _by_source(samples).items():
        own = _of_samples(of_source, rewarded_by_source[source])
        metrics = prefixed(source, {name: own[name] for name in BY_SOURCE if name in own}) | metrics
    return metrics


def tokens_per_decode_step(samples: list[Sample]) -> float:
    """1 without drafts."""
    completions = [completion for sample in samples for completion in sample.completions]
    steps = sum(completion.decode_steps or len(completion.ids) for completion in completions)
    return sum(len(completion.ids) for completion in completions) / max(1, steps)


def _by_source(samples: list[Sample]) -> defaultdict[str, list[Sample]]:
    by_source = defaultdict(list)
    for sample in samples:
        if sample.prompt.example.source:
            by_source[sample.prompt.example.source].append(sample)
    return by_source


def _of_samples(samples: list[Sample], rewarded: list[Sample]) -> Metrics:
    failed = len([sample for sample in samples if sample.failure is not None])
    counts = {
        "samples": len(rewarded),
        "failed_samples": failed,
        "skipped_samples": len(samples) - len(rewarded) - failed,
    }
    return means(_of_sample(sample) for sample in rewarded) | counts


def _of_sample(sample: Sample) -> Metrics:
    metrics: Metrics = {
        "response_length": sample.sampled_tokens,
        "prompt_length": len(sample.branches[0].prompt_ids),
        "truncated_share": 0 if sample.finished else 1,
        "turns": max(len(branch.completions) for branch in sample.branches),
        "calls": len(sample.completions),
        "branches": len(sample.branches),
    }
    if sample.reward is not None:
        metrics["reward"] = sample.reward
    return metrics | prefixed("reward", sample.metrics)


def group_metrics(groups: list[list[Sample]], recipe: ResolvedRecipe) -> Metrics:
    """mean@k and pass@k, over all groups and for each data source."""
    k = recipe.validation.samples_per_prompt
    rows = []
    for group in groups:
        rewards = [sample.reward for sample in group if sample.reward is not None]
        if not rewards:
            continue
        passes = max(rewards) >= recipe.validation.pass_reward
        row = {f"mean@{k}": fmean(rewards), f"pass@{k}": 1 if passes else 0}
        source = group[0].prompt.example.source
        if source:
            row |= prefixed(source, row)
        rows.append(row)
    return means(rows)


def update_metrics(batch: Batch, updates: list[Metrics], critic_updates: list[Metrics]) -> Metrics:
    metrics = means(mismatch.summarise(update) for update in updates)
    for name in TOTALS:
        metrics[name] = sum(update[name] for update in updates)
    plain_tokens = len(batch.tokens) - len(batch)  # no sequence's last token is ever computed
    metrics["tokens_saved_share"] = 1 - metrics["computed_tokens"] / plain_tokens
    if "lags" in batch:
        metrics["staleness_mean"] = batch["lags"].double().mean().item()
        metrics["staleness_max"] = batch["lags"].max().item()
    if critic_updates:
        metrics |= prefixed("critic", _of_critic(batch, critic_updates))
    return metrics


def _of_critic(batch: Batch, updates: list[Metrics]) -> Metrics:
    metrics = {name: value for name, value in means(updates).items() if name not in TOTALS}
    error_variance = (batch["returns"] - batch["values"]).var(correction=0)
    return_variance = batch["returns"].var(correction=0).clamp(min=1e-8)
    metrics["explained_variance"] = 1 - (error_variance / return_variance).item()
    return metrics


def speed_metrics(batch: Batch, flops: float, seconds: Metrics, recipe: ResolvedRecipe, peak: float | None) -> Metrics:
    """`peak` is one device's FLOPs a second, where that is known."""
    flops_per_second = flops / seconds["training"] / recipe.trainer_ranks
    metrics = {
        "tokens_per_second_per_device": len(batch.tokens) / seconds["total_step_time"] / recipe.devices,
        "update_flops_per_second_per_device": flops_per_second,
    }
    if peak:
        metrics["mfu"] = flops_per_second / peak
    return metrics
