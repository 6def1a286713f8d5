"""Marks in text, where only running something would give the value. They travel with it to the setting that has it.

A mark is a description between two control characters, which no file that is read may hold.
"""

import re

UNKNOWN = "\0"
UNSET = "\1"
UNKNOWN_MARK = f"{UNKNOWN}[^{UNKNOWN}]*{UNKNOWN}"
UNSET_MARK = f"{UNSET}[^{UNSET}]*{UNSET}"


def unknown(what: str) -> str:
    one_line = " ".join(what.split())
    description = one_line.replace(UNKNOWN, "").replace(UNSET, "")
    return UNKNOWN + description[:80] + UNKNOWN


def unset(name: str) -> str:
    """Empty where a script tests it. Elsewhere unknown, since the script may expect it from its environment."""
    return f"{UNSET}${name}{UNSET}"


def without_unset(text: str) -> str:
    return re.sub(UNSET_MARK, "", text)


def mark_in(value: object) -> str:
    """The first mark in text, a list or a mapping. Empty if there is none."""
    if isinstance(value, str):
        found = re.search(f"{UNKNOWN_MARK}|{UNSET_MARK}", value)
        return found[0] if found else ""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if mark := mark_in(item):
                return mark
    return ""


def explain_mark(mark: str) -> str:
    reason = "is not set in the file" if mark.startswith(UNSET) else "is not evaluated"
    return f"it depends on {mark[1:-1]}, which {reason}"
