"""Marks in text, where only running something would give the value. They travel with it to the setting that has it."""

import re
from typing import Any

UNKNOWN, UNSET = "\0", "\1"


def unknown(what: str) -> str:
    return UNKNOWN + re.sub("[\0\1]", "", " ".join(what.split()))[:80] + UNKNOWN


def unset(name: str) -> str:
    """Empty where a script tests it. Elsewhere unknown, since the script may expect it from its environment."""
    return f"{UNSET}${name}{UNSET}"


def without_unset(text: str) -> str:
    return re.sub("\1[^\1]*\1", "", text)


def mark_in(value: Any) -> str:
    """The first mark in text, a list or a mapping, or nothing."""
    if isinstance(value, list | dict):
        return next(filter(None, map(mark_in, value.values() if isinstance(value, dict) else value)), "")
    found = re.search("\0[^\0]*\0|\1[^\1]*\1", value) if isinstance(value, str) else None
    return found[0] if found else ""


def explain_mark(mark: str) -> str:
    return f"it depends on {mark[1:-1]}, which {'is not set in the file' if mark[0] == UNSET else 'is not evaluated'}"
