"""Whether a response's final answer equals the reference."""

from typing import NamedTuple

from nemo_rl_mg.rewards.math.comparison import are_equal
from nemo_rl_mg.rewards.math.extraction import final_answer, reference_answer
from nemo_rl_mg.thinking import KNOWN_MARKERS


class Grade(NamedTuple):
    score: float
    extracted: str | None  # the response's final answer


def math_reward(response: str, answer: object) -> float:
    r"""1.0 or 0.0. The final answer is the last `\boxed{}`, `<answer>`, `Answer:` or `####`, or else the last value.

    A think block does not count, even one that never ends. `answer` may be a worked solution, or a list of answers.
    """
    return grade(response, answer).score


def grade(response: str, answer: object) -> Grade:
    """What `math_reward` gives, with the final answer that it found."""
    if isinstance(answer, list | tuple):
        grades = [grade(response, one) for one in answer]
        return max(grades, key=lambda one: one.score, default=Grade(0.0, None))
    if answer is None:
        raise ValueError("The math reward needs an answer, and this row has none.")
    reference = reference_answer(str(answer))
    extracted = final_answer(_without_thinking(response), reference)
    is_correct = extracted is not None and are_equal(extracted, reference)
    return Grade(float(is_correct), extracted)


def _without_thinking(response: str) -> str:
    """By the markers of the families that we know. A run goes by its model's own before the text gets here."""
    for markers in KNOWN_MARKERS:
        _, response = markers.split(response)
    return response
