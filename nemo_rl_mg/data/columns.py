"""Which columns hold the prompt and the answer, and what a row then says."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.messages import Messages, is_message, is_trained_reply, read_messages, without_nulls
from nemo_rl_mg.data.rows import Row
from nemo_rl_mg.data.sharegpt import from_sharegpt, is_sharegpt
from nemo_rl_mg.data.written_answers import with_decimal_point
from nemo_rl_mg.errors import InputError, nearest

Ranks = tuple[tuple[str, ...], ...]

PROMPTS = ("prompt", "messages", "question", "problem", "query", "instruction", "input")
CONVERSATIONS = ("conversations", "conversation")  # the prompt, if none of those is there
# A name in an earlier rank wins: next to an `answer`, a `solution` is the working.
ANSWERS: Ranks = (
    ("reward_model.ground_truth",),
    ("answer", "expected_answer", "final_answer", "ground_truth", "label", "target"),
    ("solution",),
)
COMPLETIONS: Ranks = (
    ("completion",),
    ("response", "output", "generated_solution"),
    ("solution",),
    ("answer", "target"),
)
SOURCES = ("data_source", "problem_source")
GSM8K_MARKER = "####"


@dataclass(frozen=True)
class Example:
    row: Row
    prompt: str | Messages
    answer: Any  # whatever the file has there
    source: str | None
    completion: Messages | None = None  # what follows the prompt in a demonstration
    tools: object = None  # whatever its column of that name holds

    def prompt_hash(self) -> str:
        """Rollouts store it, to know their row again after its answer has been mended."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self.prompt, sort_keys=True, default=str).encode())


class ColumnNames:
    """A row's columns, nested ones too, found whatever their case and spacing."""

    def __init__(self, row: Row) -> None:
        self._by_normal_name = {_normalise(name): name for name in _column_names(row)}

    def __contains__(self, normal_name: str) -> bool:
        return normal_name in self._by_normal_name

    def among(self, normal_names: tuple[str, ...]) -> list[str]:
        """Those that the row has, as it spells them."""
        return [self._by_normal_name[name] for name in normal_names if name in self]

    def find(self, role: str, chosen: str | None, ranks: Ranks) -> str | None:
        """The one that the recipe has `chosen` for the role, or else the only one in the first rank that has any."""
        if chosen:
            return self._find_chosen(role, chosen)
        for rank in ranks:
            found = self.among(rank)
            if len(found) > 1:
                raise InputError(f"the {role} could be {' or '.join(found)}. Name one in data.{role}_column.")
            if found:
                return found[0]
        return None

    def require(self, role: str, chosen: str | None, ranks: Ranks) -> str:
        name = self.find(role, chosen, ranks)
        if name is None:
            raise InputError(f"no column is known as the {role}. Name one in data.{role}_column. {self._listing()}")
        return name

    def _find_chosen(self, role: str, chosen: str) -> str:
        normal_name = _normalise(chosen)
        if normal_name not in self:
            suggestion = nearest(chosen, self._by_normal_name.values())
            raise InputError(f"there is no data.{role}_column {chosen}.{suggestion} {self._listing()}")
        return self._by_normal_name[normal_name]

    def _listing(self) -> str:
        return f"Its columns are {', '.join(self._by_normal_name.values())}."


@dataclass(frozen=True)
class Columns:
    prompt: str
    answer: str | None
    source: str | None
    completion: str | None = None  # the prompt's own column, if its messages have the replies
    has_decimal_commas: bool = False

    @classmethod
    def recognise(cls, row: Row, options: Data, needs_answer: bool, needs_completion: bool = False) -> Self:
        names = ColumnNames(row)
        # In verl's layout it is `prompt`, whatever other columns there are.
        is_verl = "reward_model.ground_truth" in names and "prompt" in names
        prompt_names = ("prompt",) if is_verl else PROMPTS
        prompt = names.require("prompt", options.prompt_column, (prompt_names, CONVERSATIONS))
        sources = names.among(SOURCES)
        source = sources[0] if sources else None

        if needs_completion:
            has_own_column = options.completion_column is not None or "completion" in names
            if _has_replies(_value_at(row, prompt)) and not has_own_column:
                completion = prompt
            else:
                completion = names.require("completion", options.completion_column, COMPLETIONS)
            return cls(prompt, answer=None, source=source, completion=completion)

        answer: str | None
        if needs_answer:
            answer = names.require("answer", options.answer_column, ANSWERS)
        else:
            answer = names.find("answer", options.answer_column, ANSWERS)
        return cls(prompt, answer, source, has_decimal_commas=bool(options.decimal_comma))

    def read(self, row: Row, has_padding: bool = False) -> Example:
        """`has_padding` says that a null in a nested mapping stands for a key that only other rows have."""

        def cell(name: str) -> object:
            value = _value_at(row, name)
            if is_sharegpt(value):
                value = from_sharegpt(value, name, system=row.get("system") if name == self.prompt else None)
            return without_nulls(value) if has_padding else value

        prompt = _text_or_messages(cell(self.prompt), self.prompt)
        completion = None
        if self.completion:
            messages = _as_messages(_text_or_messages(cell(self.completion), self.completion))
            first_reply = self._find_first_reply(messages)
            completion = messages[first_reply:]
            if self.completion == self.prompt:
                prompt = messages[:first_reply]
        tools = cell("tools") if "tools" in row else cell("functions")  # the second is the API's older name
        return Example(row, prompt, self.read_answer(row), self.read_source(row), completion, tools)

    def as_written(self, row: Row) -> tuple[object, object]:
        """The prompt and the completion, for a fingerprint. Checkpoints store that, so this form must not change."""

        def cell(name: str | None) -> Any:
            value = _value_at(row, name)
            if not isinstance(value, list):
                return value
            return [{key: part for key, part in message.items() if part is not None} for message in value]

        prompt = cell(self.prompt)
        if self.completion is None:
            return prompt, None
        if self.completion != self.prompt:
            return prompt, _as_messages(cell(self.completion))
        roles = [message.get("role") for message in prompt]
        first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
        return prompt[:first_reply], prompt[first_reply:]

    def read_answer(self, row: Row) -> object:
        answer = _value_at(row, self.answer)
        if isinstance(answer, str):
            answer = _final_answer(answer)
        return with_decimal_point(answer) if self.has_decimal_commas else answer

    def read_source(self, row: Row) -> str | None:
        source = _value_at(row, self.source)
        return None if source in (None, "") else str(source)

    def check_answer(self, answer: object) -> None:
        if self.answer is None:
            raise InputError("its reward needs an answer, and no column is known as that. Set data.answer_column.")
        is_nan = isinstance(answer, float) and math.isnan(answer)  # as pandas writes a missing value
        if answer is None or is_nan or not str(answer).strip():
            raise InputError(f"{self.answer} is empty.")

    def __str__(self) -> str:
        roles = {"prompt": self.prompt, "answer": self.answer, "completion": self.completion, "source": self.source}
        return ", ".join(f'{role} in "{name}"' for role, name in roles.items() if name)

    def _find_first_reply(self, messages: Messages) -> int:
        """A completion's own column must start with it. A whole conversation must have the prompt before it."""
        replies = [index for index, message in enumerate(messages) if is_trained_reply(message)]
        if not replies:
            follows_the_prompt = False
        elif self.completion == self.prompt:
            follows_the_prompt = replies[0] > 0
        else:
            follows_the_prompt = replies[0] == 0
        if not follows_the_prompt:
            raise InputError(f"{self.completion} must have a reply of the assistant's, which follows the prompt.")
        return replies[0]


def names_a_prompt(options: Data, cells: list[str]) -> bool:
    """Whether these cells could be a header. A nested column, such as info.question, is there by its outer name."""
    wanted = (_outer_name(options.prompt_column),) if options.prompt_column else (*PROMPTS, *CONVERSATIONS)
    return any(_outer_name(cell) in wanted for cell in cells)


def _final_answer(answer: str) -> str:
    """72 for a worked solution whose last line is "#### 72", as in GSM8K."""
    _, line_break, last_line = answer.rstrip().rpartition("\n")
    if line_break and last_line.startswith(GSM8K_MARKER):
        return last_line.removeprefix(GSM8K_MARKER).lstrip() or answer
    return answer


def _normalise(name: str) -> str:
    """final_answer for " Final Answer" and for "final-answer"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _outer_name(name: str) -> str:
    return _normalise(name).partition(".")[0]


def _column_names(row: Row) -> list[str]:
    """{"a": 1, "b": {"c": 2}} has a, b and b.c."""
    names = list(row)
    for name, value in row.items():
        if isinstance(value, dict):
            names.extend(f"{name}.{inner}" for inner in _column_names(value))
    return names


def _value_at(row: object, name: str | None) -> object:
    """A dot reaches into a nested column, unless a column has it in its own name. None if there is none."""
    if name is None or not isinstance(row, dict):
        return None
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    return _value_at(row.get(outer), inner)


def _text_or_messages(value: object, name: str) -> str | Messages:
    if isinstance(value, list) and value and all(is_message(message) for message in value):
        return read_messages(value, name)
    if isinstance(value, str) and value.strip():
        return value
    raise InputError(f"{name} must be text, or messages with a role and content, not {value!r:.80}.")


def _as_messages(completion: str | Messages) -> Messages:
    if isinstance(completion, str):
        return [{"role": "assistant", "content": completion}]
    return completion


def _has_replies(value: object) -> bool:
    if is_sharegpt(value):
        value = from_sharegpt(value, "its conversation")
    if not isinstance(value, list):
        return False
    messages = [message for message in value if is_message(message)]
    return any(message.get("role") == "assistant" or message.get("type") == "function_call" for message in messages)
