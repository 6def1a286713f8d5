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
COMPLETIONS = (("completion",), ("response", "output", "generated_solution"), ("solution",), ("answer", "target"))
SOURCES = ("data_source", "problem_source")


@dataclass(frozen=True)
class Example:
    row: Row
    prompt: str | Messages
    answer: Any
    source: str | None
    completion: Messages | None = None  # what follows the prompt in a demonstration


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    source: str | None
    needs_answer: bool
    completion: str | None = None  # the prompt's own column, if its messages have the replies

    @classmethod
    def recognise(cls, row: Row, options: Data, needs_answer: bool, needs_completion: bool = False) -> Self:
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
        source = next((names[name] for name in SOURCES if name in names), None)
        if not needs_completion:
            return cls(str(prompt), find("answer", options.answer_column, ANSWERS, needs_answer), source, needs_answer)
        messages = _at(row, prompt)
        has_replies = isinstance(messages, list) and any(_is_message(one) and _is_reply(one) for one in messages)
        is_whole = has_replies and "completion" not in names
        completion = (
            prompt
            if is_whole and not options.completion_column
            else find("completion", options.completion_column, COMPLETIONS, True)
        )
        return cls(str(prompt), None, source, False, completion)

    def read(self, row: Row) -> Example:
        prompt, answer, source = _text_or_messages(row, self.prompt), _at(row, self.answer), _at(row, self.source)
        completion = None
        if self.completion:
            whole = _text_or_messages(row, self.completion)
            completion = [{"role": "assistant", "content": whole}] if isinstance(whole, str) else whole
            first = next((at for at, message in enumerate(completion) if _is_reply(message)), None)
            if first is None or (self.completion == self.prompt) != (first > 0):
                raise InputError(f"{self.completion} must have a reply of the assistant's, which follows the prompt.")
            if first:
                prompt, completion = completion[:first], completion[first:]
        if isinstance(answer, str) and (worked := re.search(r"\n#### *(.+?)\s*$", answer)):
            answer = worked[1]  # GSM8K's
        if self.needs_answer and (answer is None or answer != answer or not str(answer).strip()):
            raise InputError(f"{self.answer} is empty.")
        return Example(row, prompt, answer, None if source in (None, "") else str(source), completion)

    def __str__(self) -> str:
        roles = {"prompt": self.prompt, "answer": self.answer, "completion": self.completion, "source": self.source}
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


def _text_or_messages(row: Row, name: str) -> str | Messages:
    value = _at(row, name)
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return [{key: part for key, part in message.items() if part is not None} for message in value]
    if not (isinstance(value, str) and value.strip()):
        raise InputError(f"{name} must be text, or messages with a role and content, not {value!r:.80}.")
    return value


def _is_reply(message: dict[str, Any]) -> bool:
    return bool(message.get("role") == "assistant")


def _is_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
    return has_role and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
