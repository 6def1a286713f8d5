"""The two kinds of failure that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message names it. Exit status 2."""


class RunError(RuntimeError):
    """The input was accepted, but the run can't go on. Exit status 1."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The sentence " Did you mean X?", or nothing when no choice is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""
