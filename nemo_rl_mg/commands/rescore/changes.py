"""What differs between the old rewards and the new."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_rl_mg.algorithms.advantages import are_equal
from nemo_rl_mg.commands.sample_files import Episode, Line

KEPT_CHARACTERS = 2000  # of a response's end. Every change is held in memory.


class Change(NamedTuple):
    file: str
    group: int
    episode: int
    place: str | None
    answer: object
    response: str
    reward_before: float | None
    reward_after: float | None
    extracted_before: str | None
    extracted_after: str | None
    failure: str | None

    @property
    def size(self) -> float:
        return abs((self.reward_after or 0) - (self.reward_before or 0))


@dataclass
class Tally:
    samples: int = 0
    raised: int = 0
    lowered: int = 0
    gained: int = 0  # a reward, where it had none
    lost: int = 0
    groups: int = 0
    reordered_groups: int = 0
    before: list[float] = field(default_factory=list)  # the rewards
    after: list[float] = field(default_factory=list)

    def add_group(self, before: list[float | None], after: list[float | None]) -> None:
        self.groups += 1
        self.samples += len(before)
        self.before += [reward for reward in before if reward is not None]
        self.after += [reward for reward in after if reward is not None]
        with_both = []
        for old, new in zip(before, after, strict=True):
            if old is not None and new is not None:
                with_both.append((old, new))
                self.raised += _order(new, old) > 0
                self.lowered += _order(new, old) < 0
            elif new is not None:
                self.gained += 1
            elif old is not None:
                self.lost += 1
        # Sorted by the old reward, any change of order shows between two neighbours.
        neighbours = itertools.pairwise(sorted(with_both))
        self.reordered_groups += any(_order(a[0], b[0]) != _order(a[1], b[1]) for a, b in neighbours)


class Comparison:
    def __init__(self) -> None:
        self.total = Tally()
        self.by_file: defaultdict[str, Tally] = defaultdict(Tally)
        self.changes: list[Change] = []
        self.failures: list[str] = []  # of the new reward
        self.left_alone = 0

    def add_group(self, file: str, old_group: list[Episode], new_group: list[Episode]) -> None:
        """An episode that could not be scored again is the same object in both."""
        before = [episode[-1].get("reward") for episode in old_group]
        after = [episode[-1].get("reward") for episode in new_group]
        self.total.add_group(before, after)
        self.by_file[file].add_group(before, after)
        for index, (old, new) in enumerate(zip(old_group, new_group, strict=True)):
            if new is old:
                self.left_alone += 1
                continue
            if new[-1].get("failure"):
                self.failures.append(new[-1]["failure"])
            if _differ(before[index], after[index]):
                self.changes.append(_change(file, index, old[-1], new[-1]))


def _change(file: str, index: int, old: Line, new: Line) -> Change:
    return Change(
        file=file,
        group=new["group"],
        episode=new.get("episode", index),
        place=new["place"],
        answer=new["answer"],
        response=new.get("response", "")[-KEPT_CHARACTERS:],
        reward_before=old.get("reward"),
        reward_after=new["reward"],
        extracted_before=old.get("extracted"),
        extracted_after=new["extracted"],
        failure=new.get("failure"),
    )


def _differ(before: float | None, after: float | None) -> bool:
    if before is None or after is None:
        return before != after
    return _order(before, after) != 0


def _order(first: float, second: float) -> int:
    """1, 0 or -1. Rewards that differ only by rounding are equal, as they are for an advantage."""
    if first == second or are_equal([first, second]):
        return 0
    return 1 if first > second else -1
