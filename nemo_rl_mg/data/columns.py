"""Which columns hold the prompt and the answer, and what a row then says."""

import re
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.text_files import Row
from nemo_rl_mg.errors import InputError, nearest

Messages = list[dict[str, Any]]

PROMPTS = ("prompt", "messages", "question", "problem", "query", "instruction", "input")
# A name in an earlier rank wins: next to an `answer`, a `solution` is the working.
ANSWERS = (
    ("reward_model.ground_truth",),
    ("answer", "expected_answer", "final_answer", "ground_truth", "label", "target"),
    ("solution",),
)
SOURCES = ("data_source", "problem_source")


@dataclass(frozen=True)
class Example:
    row: Row
    prompt: str | Messages
    answer: Any
    source: str | None


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    source: str | None
    needs_answer: bool

    @classmethod
    def recognise(cls, row: Row, options: Data, needs_answer: bool) -> Self:
        names = {_plain(name): name for name in _names(row)}

        def find(role: str, chosen: str | None, ranks: tuple[tuple[str, ...], ...], is_needed: bool) -> str | None:
            found = next(filter(None, ([names[name] for name in rank if name in names] for rank in ranks)), [])
            if chosen and _plain(chosen) in names:
                return chosen if chosen in names.values() else names[_plain(chosen)]
            columns = f"Its columns are {', '.join(names.values())}."
            if chosen:
                raise InputError(f"there is no data.{role}_column {chosen}.{nearest(chosen, names.values())} {columns}")
            if len(found) > 1:
                raise InputError(f"the {role} could be {' or '.join(found)}. Name one in data.{role}_column.")
            if is_needed and not found:
                raise InputError(f"no column is known as the {role}. Name one in data.{role}_column. {columns}")
            return found[0] if found else None

        is_verl = "reward_model.ground_truth" in names and "prompt" in names
        prompt = find("prompt", options.prompt_column, (("prompt",),) if is_verl else (PROMPTS,), True)
        answer = find("answer", options.answer_column, ANSWERS, needs_answer)
        return cls(str(prompt), answer, next((names[name] for name in SOURCES if name in names), None), needs_answer)

    def read(self, row: Row) -> Example:
        prompt, answer, source = (_at(row, name) for name in (self.prompt, self.answer, self.source))
        if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
            prompt = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        elif not (isinstance(prompt, str) and prompt.strip()):
            raise InputError(f"{self.prompt} must be text, or messages with a role and content, not {prompt!r:.80}.")
        if isinstance(answer, str) and (worked := re.search(r"\n#### *(.+?)\s*$", answer)):
            answer = worked[1]  # GSM8K's
        if self.needs_answer and (answer is None or answer != answer or not str(answer).strip()):
            raise InputError(f"{self.answer} is empty.")
        return Example(row, prompt, answer, None if source in (None, "") else str(source))

    def __str__(self) -> str:
        roles = {"prompt": self.prompt, "answer": self.answer, "source": self.source}
        return ", ".join(f'{role} in "{name}"' for role, name in roles.items() if name)


def names_a_prompt(options: Data, cells: list[str]) -> bool:
    wanted = [_plain(options.prompt_column).partition(".")[0]] if options.prompt_column else PROMPTS
    return any(_plain(cell).partition(".")[0] in wanted for cell in cells)


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _names(row: Row) -> list[str]:
    nested = [f"{name}.{inner}" for name, value in row.items() if isinstance(value, dict) for inner in _names(value)]
    return [*row, *nested]


def _at(row: Any, name: str | None) -> Any:
    if name is None or not isinstance(row, dict):
        return None
    outer, _, inner = name.partition(".")
    return row[name] if name in row else _at(row.get(outer), inner)


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
