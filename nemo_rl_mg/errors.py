"""The kinds of failure that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message names it. Exit status 2."""


class DamagedCheckpoint(InputError):
    """Its files are not as they were written."""


class RunError(RuntimeError):
    """The input was accepted, but the run can't go on. Exit status 1."""


class WorkerDied(RunError):
    """A process ended or froze. Unlike an exception in it, that may not happen again."""


class StoppedEarly(Exception):
    """A signal or the time limit ended the run. Running it again goes on from its checkpoint. Exit status 75."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The sentence " Did you mean X?", or nothing when no choice is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""


def printable(text: str) -> str:
    """Nothing that YAML or a terminal takes for the end of a line, or for a command."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def with_remedy(error: Exception | None, remedy: str) -> str:
    """Its message, with what is being done about it at the end of the first line."""
    headline, line_break, details = str(error).partition("\n")
    return f"{headline} {remedy}{line_break}{details}"
