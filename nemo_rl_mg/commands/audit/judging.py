"""Which rewards are wrong. A reward may have any scale, so each source's is learnt from its own rows."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from nemo_rl_mg.commands.audit.replies import Kind
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.trainer.summaries import without_traceback


class Trial(NamedTuple):
    kind: Kind
    reply: str
    sample: Sample  # with its reward


RowTrials = list[Trial]


class Scale(NamedTuple):
    """What a right reply and a wrong one typically get."""

    right: float
    wrong: float

    @property
    def pass_mark(self) -> float:
        return (self.right + self.wrong) / 2


class SourceSummary(NamedTuple):
    source: str | None
    form: str | None  # of a right reply. None if no row has an answer to put in one.
    scale: Scale | None  # None if no row's own answer beats a wrong one


@dataclass
class Audit:
    rows: int = 0  # that were tried
    data_rows: int = 0  # that there are
    rows_by_kind: Counter[Kind] = field(default_factory=Counter)
    sources: list[SourceSummary] = field(default_factory=list)
    findings: list[Trial] = field(default_factory=list)  # at most one of each kind for a row
    row_failures: list[str] = field(default_factory=list)  # on a row's own answer, or else on all of its replies

    @property
    def wrong_rows(self) -> int:
        return len({finding.sample.prompt.origin for finding in self.findings})

    def add_source(self, source: str | None, form: str, rows: list[RowTrials]) -> None:
        scale = scale_of(rows)
        has_answers = any(row[0].kind == "own_answer" for row in rows)
        self.sources.append(SourceSummary(source, form if has_answers else None, scale))
        self.rows += len(rows)
        for row in rows:
            self.rows_by_kind.update({trial.kind for trial in row})
            first = row[0]
            if first.sample.failure and (first.kind == "own_answer" or all(trial.sample.failure for trial in row)):
                self.row_failures.append(without_traceback(first.sample.failure))
            first_of_each_kind: dict[Kind, Trial] = {}
            for trial in row:
                if _is_wrong(trial, _reward_for("own_answer", row), scale):
                    first_of_each_kind.setdefault(trial.kind, trial)
            self.findings += first_of_each_kind.values()


def scale_of(rows: list[RowTrials]) -> Scale | None:
    """From the rows where the reward tells right from wrong, so that it holds even if most rows are broken."""
    rights = []
    wrongs = []
    for row in rows:
        right = _reward_for("own_answer", row)
        wrong = _reward_for("other_answer", row)
        if wrong is None:
            wrong = _reward_for("empty", row)
        if right is not None and wrong is not None and right > wrong:
            rights.append(right)
            wrongs.append(wrong)
    return Scale(median(rights), median(wrongs)) if rights else None


def _reward_for(kind: Kind, row: RowTrials) -> float | None:
    return next((trial.sample.reward for trial in row if trial.kind == kind), None)


def _is_wrong(trial: Trial, own_reward: float | None, scale: Scale | None) -> bool:
    reward = trial.sample.reward
    if trial.sample.failure:
        return True
    if trial.kind == "own_answer":
        return reward is None or scale is None or reward < scale.pass_mark
    if reward is None:  # which leaves a wrong reply out, and so does not teach it
        return False
    if scale is None:
        return own_reward is not None and reward >= own_reward > 0
    return reward >= scale.pass_mark
