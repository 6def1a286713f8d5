"""`report --where`: a condition on one field of a sample."""

import json
import math
import operator
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg.errors import InputError, nearest

NUMBER_FIELDS = ("step", "row", "group", "reward", "advantage")
OTHER_FIELDS = ("split", "place", "source", "answer", "extracted", "finished", "prompt", "response", "failure")
SCORES = "scores."
NEWER_FIELDS = ("row", "place", "source", "answer", "extracted", "scores")  # than release 6633f5b
SYNTAX = re.compile(r"([^<>=!~]+)(<=|>=|!=|!~|==|[<>=~])(.*)", re.DOTALL)
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    field: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = SYNTAX.fullmatch(text)
        if not match:
            raise InputError(f"--where {text}: write a field, one of = != < <= > >= ~ !~, and a value.")
        condition = cls(match[1].strip(), match[2], match[3].strip())
        fields = (*NUMBER_FIELDS, *OTHER_FIELDS)
        is_a_score = condition.field.startswith(SCORES)
        if not (is_a_score or condition.field in fields):
            raise InputError(
                f"--where {text}: a sample has no {condition.field}.{nearest(condition.field, fields)} "
                f"It has {', '.join(fields)} and {SCORES}NAME."
            )
        has_numbers = is_a_score or condition.field in NUMBER_FIELDS
        needs_number = condition.operator in ORDERS or (has_numbers and condition.value != "null")
        if needs_number and _as_number(condition.value) is None:
            raise InputError(f"--where {text}: {condition.value!r} is not a number.")
        return condition

    def holds(self, sample: dict[str, Any]) -> bool:
        """A field that the sample lacks is null."""
        if self.field.startswith(SCORES):
            found = sample.get("scores", {}).get(self.field.removeprefix(SCORES))
        else:
            found = sample.get(self.field)
        text = found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)
        if self.operator in ORDERS:
            number = _as_number(text)
            return number is not None and ORDERS[self.operator](number, float(self.value))
        if self.operator in ("~", "!~"):
            is_met = found is not None and self.value in text
        elif isinstance(found, float):
            is_met = self._is_close(found)
        elif self.field == "place":
            is_met = text == self.value or text.endswith(f"/{self.value}")  # the file's folder may be left out
        else:
            is_met = text == self.value or (type(found) is int and found == _as_number(self.value))
        return not is_met if self.operator.startswith("!") else is_met

    def _is_close(self, found: float) -> bool:
        """A weighted sum may be 0.30000000000000004."""
        wanted = _as_number(self.value)
        return wanted is not None and math.isclose(found, wanted)


def check_stored(conditions: list[Condition], stored: set[str], run: Path) -> None:
    """`stored` are the fields that any of the run's samples has."""
    for condition in conditions:
        field = condition.field.partition(".")[0]
        if field in NEWER_FIELDS and field not in stored:
            raise InputError(
                f"--where: the samples in {run} were saved without their {field}. "
                "`nemo-rl-mg rescore RUN_DIR --output NEW_DIR` writes a copy that has it."
            )


def check_scores(conditions: list[Condition], names: set[str]) -> None:
    """`names` are those of the scores that any sample has. A misspelt one would only seem to match nothing."""
    for condition in conditions:
        name = condition.field.removeprefix(SCORES)
        if condition.field.startswith(SCORES) and name not in names:
            raise InputError(f"--where: no saved sample has a score called {name}.{nearest(name, names)}")


def _as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
