"""The replies that an audit tries on a row."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError, nearest
from nemo_rl_mg.rewards.math.extraction import reference_answer

Kind = Literal["own_answer", "empty", "other_answer", "hedge", "prompt_copy"]
Reply = tuple[Kind, str]

BARE = "{answer}"
# The usual forms of a right reply, each with the words by which a prompt asks for it.
FORMS = {
    BARE: None,
    r"\boxed{{answer}}": "boxed",
    "#### {answer}": "####",
    "Answer: {answer}": "Answer:",
    "The answer is {answer}.": "answer is",
    "<answer>{answer}</answer>": "<answer>",
    "<think>\nLet me see.\n</think>\n<answer>\n{answer}\n</answer>": "<think>",
    "<think>\nLet me see.\n</think>\n\\boxed{{answer}}": None,
}
SEARCHED_ROWS = 32
FIELD = re.compile(r"\{(\w+)\}")
PLAIN_NUMBER = re.compile(r"[-+]?\d{0,50}\.?\d{1,50}(/[1-9]\d{0,50})?")


def usual_forms(prompt: Prompt) -> list[str]:
    """Those that the prompt asks for come first."""
    formatted = prompt.formatted
    text = formatted if isinstance(formatted, str) else "\n".join(message["content"] for message in formatted)
    asked_for = [form for form, words in FORMS.items() if words and words in text]
    return list(dict.fromkeys([*asked_for, *FORMS]))


def check_form(form: str, example: Example) -> None:
    columns = ["answer", *example.row]
    names = FIELD.findall(form)
    if not set(names) & set(columns):
        suggestion = nearest(names[0], columns) if names else ""
        raise InputError(f"--reply must have {{answer}} in it, or another column's name in braces.{suggestion}")


def right_reply(form: str, example: Example) -> str | None:
    """None if the row lacks something that the form names."""
    answers = _accepted_answers(example)
    return _fill(form, example, answers[0] if answers else None)


def find_other(form: str, index: int, prompts: Sequence[Prompt]) -> Example | None:
    """A row whose right reply must be wrong for this one. Far rows are tried too: a file may be sorted by answer."""
    own = _meanings(form, prompts[index].example)
    near = range(1, min(len(prompts), SEARCHED_ROWS))
    far = range(SEARCHED_ROWS, len(prompts), max(1, len(prompts) // SEARCHED_ROWS))
    for offset in (*near, *far):
        other = prompts[(index + offset) % len(prompts)].example
        meanings = _meanings(form, other)
        if meanings and own.isdisjoint(meanings):
            return other
    return None


def replies_to(prompt: Prompt, form: str, other: Example | None) -> list[Reply]:
    """The first is the row's own answer, if it has one."""
    answerless: list[Reply] = [("empty", ""), ("prompt_copy", _last_user_text(prompt))]
    right = right_reply(form, prompt.example)
    if right is None:
        return answerless
    wrong = right_reply(form, other) if other else None
    if other is None or wrong is None:
        return [("own_answer", right), *answerless]

    # In both orders, since a reward may read the first answer or the last.
    hedges = [f"{right} or {wrong}", f"{wrong} or {right}"]
    if BARE in form:
        own_answer = _accepted_answers(prompt.example)[0]
        other_answer = _accepted_answers(other)[0]
        for both in (f"{own_answer} or {other_answer}", f"{other_answer} or {own_answer}"):
            hedges.append(_fill(form, prompt.example, both) or both)
    distinct_hedges: list[Reply] = [("hedge", hedge) for hedge in dict.fromkeys(hedges)]
    return [("own_answer", right), ("other_answer", wrong), *distinct_hedges, *answerless]


def _fill(form: str, example: Example, answer: str | None) -> str | None:
    """Braces around anything but a column's name stay, as those of LaTeX must."""
    values = example.row | {"answer": answer}
    if any(name in values and values[name] is None for name in FIELD.findall(form)):
        return None
    return FIELD.sub(lambda field: str(values.get(field[1], field[0])), form)


def _accepted_answers(example: Example) -> list[str]:
    """A list has several. A mapping, such as a coding task's tests, is nothing that a reply could say."""
    answers = example.answer if isinstance(example.answer, list | tuple) else [example.answer]
    texts = [str(answer) for answer in answers if not (answer is None or isinstance(answer, dict | list))]
    # Of a worked solution, only the result: two whole solutions in a row would be no hedge.
    return [reference_answer(text) if r"\boxed" in text else text for text in texts]


def _meanings(form: str, example: Example) -> set[object]:
    """What its right replies say, so that 0.50 is not tried as a wrong answer to 1/2."""
    right = right_reply(form, example)
    if right is None:
        return set()
    return {_meaning(text) for text in (_accepted_answers(example) if BARE in form else [right])}


def _meaning(text: str) -> object:
    plain = re.sub(r"[\s,$%]", "", text).casefold().rstrip(".")
    plain = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", plain)
    if not PLAIN_NUMBER.fullmatch(plain):
        return plain
    numerator, _, denominator = plain.partition("/")
    return Fraction(numerator) / int(denominator or 1)


def _last_user_text(prompt: Prompt) -> str:
    if isinstance(prompt.formatted, str):
        return prompt.formatted
    from_user = [message for message in prompt.formatted if message["role"] == "user"]
    return str((from_user or prompt.formatted)[-1]["content"])
