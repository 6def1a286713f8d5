"""A comparison of rewards, for a person and for a program."""

from statistics import fmean
from typing import Any

from nemo_rl_mg.commands.rescore.changes import Change, Comparison, Tally
from nemo_rl_mg.commands.scoring import quoted, shown_reward
from nemo_rl_mg.errors import printable
from nemo_rl_mg.trainer.summaries import without_traceback

SHOWN_FILES = 20
SHOWN_CHANGES = 5  # of each kind
ROW = "{:18}{:>9}{:>13}{:>12}{:>8}{:>9}{:>18}"


def as_object(comparison: Comparison) -> dict[str, Any]:
    return _figures(comparison.total) | {
        "failed": len(comparison.failures),
        "left_alone": comparison.left_alone,
        "files": {file: _figures(tally) for file, tally in comparison.by_file.items()},
        "changes": [change._asdict() for change in comparison.changes],
    }


def as_text(comparison: Comparison) -> str:
    total = comparison.total
    lines = _table(comparison)
    kinds: dict[str, list[Change]] = {"Raised most": [], "Lowered most": [], "Gained or lost a reward": []}
    for change in sorted(comparison.changes, key=lambda change: change.size, reverse=True):
        kinds[_kind_of(change)].append(change)
    for title, changes in kinds.items():
        if changes:
            lines += ["", f"{title}:"]
        first_of_each_row: dict[str | None, Change] = {}  # or one group would fill the list
        for change in changes:
            first_of_each_row.setdefault(change.place, change)
        for change in list(first_of_each_row.values())[:SHOWN_CHANGES]:
            lines += _describe(change)

    lines.append("")
    if comparison.failures:
        first = printable(without_traceback(comparison.failures[0]))
        lines.append(f"{len(comparison.failures):,} samples could not be scored. {first}")
    if comparison.left_alone:
        lines.append(
            f"{comparison.left_alone:,} episodes are left as they were: their agent or environment failed, "
            "or they were saved without scored_messages, as by an earlier release."
        )
    lines.append(
        f"{len(comparison.changes):,} of {total.samples:,} rewards changed, "
        f"and the order within {total.reordered_groups:,} of {total.groups:,} groups."
    )
    return "\n".join(lines)


def _figures(tally: Tally) -> dict[str, Any]:
    counts = ("samples", "raised", "lowered", "gained", "lost", "groups", "reordered_groups")
    means = {"reward_before": _mean(tally.before), "reward_after": _mean(tally.after)}
    return {name: getattr(tally, name) for name in counts} | means


def _mean(rewards: list[float]) -> float | None:
    return fmean(rewards) if rewards else None


def _table(comparison: Comparison) -> list[str]:
    rows = [_row(file, tally) for file, tally in comparison.by_file.items()]
    if len(rows) > SHOWN_FILES:
        half = SHOWN_FILES // 2
        rows = [*rows[:half], "...", *rows[-half:]]
    header = ROW.format("", "samples", "mean before", "mean after", "raised", "lowered", "groups reordered")
    return [header, *rows, _row("all", comparison.total)]


def _row(label: str, tally: Tally) -> str:
    before = shown_reward(_mean(tally.before))
    after = shown_reward(_mean(tally.after))
    reordered = f"{tally.reordered_groups} of {tally.groups}"
    return ROW.format(printable(label), tally.samples, before, after, tally.raised, tally.lowered, reordered)


def _kind_of(change: Change) -> str:
    if change.reward_before is None or change.reward_after is None:
        return "Gained or lost a reward"
    return "Raised most" if change.reward_after > change.reward_before else "Lowered most"


def _describe(change: Change) -> list[str]:
    rewards = f"{shown_reward(change.reward_before)} -> {shown_reward(change.reward_after)}"
    if change.extracted_before != change.extracted_after:
        before, after = (
            "none" if one is None else quoted(one) for one in (change.extracted_before, change.extracted_after)
        )
        rewards += f", extracted {before} -> {after}"
    return [
        printable(f"  {change.place}, in {change.file}. Its answer is {quoted(change.answer)}."),
        f"    {quoted(change.response)}: {rewards}",
    ]
