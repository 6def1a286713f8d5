"""A source's settings while they are converted. Each ends up carried over, without effect, or refused."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nemo_rl_mg.commands.convert.interpolation import Interpolator
from nemo_rl_mg.commands.convert.tables import Restriction, Table, covers
from nemo_rl_mg.commands.convert.unknowns import explain_mark, mark_in
from nemo_rl_mg.commands.convert.values import Values, as_number, flatten, is_number, under
from nemo_rl_mg.errors import nearest

MOST_REFUSALS = 100  # past which unknown keys are left out, since finding the nearest known one is slow


class Source:
    """Reading a key counts it as carried over, but for `peek`.

    A value of the wrong kind is refused, and the reader gives a stand-in. So translation goes on, and one error can
    name every fault.
    """

    def __init__(self, given: Values, table: Table) -> None:
        self.table = table
        self._interpolator = Interpolator(table.defaults | given)
        self.given: Values = {}
        for key in given:
            self.given.update(flatten(self._interpolator.value(key), key))
        self.ours: Values = {"cluster.device": "cuda"}
        self.origins: dict[str, str] = {}  # our key, and the source's that gave it
        self.notes: list[str] = []
        self.refusals: dict[str, str] = {}
        self._used: set[str] = set()
        # From the usual names of what has been renamed to the source's own.
        self._own_keys: dict[str, str] = {}
        self._own_sections: dict[str, str] = {}
        self._without_effect: set[str] = set()

    def rename(self, usual_names: dict[str, str], defaults: Values | None = None) -> None:
        """Gives sections the names by which the table knows them. Messages keep the source's own."""
        for key in list(self.given):
            usual = _renamed(key, usual_names)
            if usual != key:
                self._own_keys[usual] = self.own_name(key)
                self.given[usual] = self.given.pop(key)
        for section, usual in usual_names.items():
            self._own_sections[usual] = self.own_name(section)
        self.table = replace(self.table, defaults=self.table.defaults | (defaults or {}))
        self._interpolator = Interpolator(self.table.defaults | self.given)

    def split_off(self, usual_names: dict[str, str], defaults: Values) -> "Source":
        """Takes away the unread settings of a second model, as a source in which they have the policy's names."""
        part = Source({}, self.table)
        for key in list(self.given):
            if key not in self._used and any(covers(section, key) for section in usual_names):
                part.given[key] = self.given.pop(key)
        part.rename(usual_names, defaults)
        return part

    def rejoin(self, part: "Source") -> None:
        """Takes over the refusals, the notes and the settings without effect of what was split off."""
        self._without_effect.update(part.classify_the_rest())
        self.refusals.update({part.own_name(key): refusal for key, refusal in part.refusals.items()})
        self.notes += part.notes

    def own_name(self, key: str) -> str:
        """As the source spells it."""
        if key in self.given:
            return self._own_keys.get(key, key)
        innermost_first = dict(sorted(self._own_sections.items(), reverse=True))
        return _renamed(key, innermost_first)

    def peek(self, key: str, default: Any = None) -> Any:
        """Without counting it as carried over."""
        if key in self.given:
            return self.given[key]
        if self.table.defaults.get(key) is not None:
            return self._interpolator.value(key)
        return default

    def get(self, key: str, default: Any = None) -> Any:
        self._used.add(key)
        value = self.peek(key, default)
        if mark := mark_in(value):
            self.refuse(key, f"{explain_mark(mark)}. Give its value")
            return default
        return value

    def label(self, key: str) -> str | None:
        """A name for the logs, which is left out if it is unknown."""
        value = self.peek(key)
        if value is None or mark_in(value):
            return None
        return str(self.get(key))

    def first_given(self, *keys: str) -> str:
        """For a setting that has had several names."""
        for key in keys:
            if self.given.get(key) is not None:
                return key
        return keys[0]

    def flag(self, key: str) -> bool:
        """Null is false."""
        value = self.get(key)
        return self._checked(key, value, isinstance(value, bool), "true or false") is True

    def number(self, key: str) -> float:
        """Null is 0."""
        value = as_number(self.get(key))
        return self._checked(key, value, is_number(value), "a number") or 0

    def count(self, key: str) -> int:
        """Null is 1."""
        value = as_number(self.get(key))
        is_count = is_number(value) and value >= 1 and value % 1 == 0
        return int(self._checked(key, value, is_count, "1 or more") or 1)

    def text(self, key: str, default: str | None = None) -> str:
        """Null is empty."""
        value = self.get(key, default)
        return self._checked(key, value, isinstance(value, str), "text") or ""

    def choice[T](self, key: str, meanings: Mapping[Any, T]) -> T:
        value = self.get(key)
        if isinstance(value, list | dict) or value not in meanings:
            self.refuse(key, "that has no counterpart here", *meanings)
            return next(iter(meanings.values()))
        return meanings[value]

    def set(self, ours: str, value: object, origin: str = "") -> None:
        self.ours[ours] = value
        if origin:
            self.origins[ours] = origin

    def set_all(self, section: str, **values: object) -> None:
        for name, value in values.items():
            self.set(f"{section}.{name}", value)

    def drop(self, section: str) -> bool:
        """Takes away one of our keys, or a section of them. Gives whether there was any."""
        keys = [key for key in self.ours if covers(section, key)]
        for key in keys:
            del self.ours[key]
        return bool(keys)

    def carry(self, key: str, ours: str) -> None:
        """As it is. Our schema checks it."""
        value = self.get(key)
        number = as_number(value)
        may_be_text = ours.startswith(("model.name", "model.tokenizer", "teacher.model.name", "data."))
        if is_number(number) and not may_be_text:
            value = int(number) if number % 1 == 0 else number  # `div` gives 2.0
        self.set(ours, value, key)

    def carry_table(self) -> None:
        for key, ours in self.table.carried.items():
            if not self._switched_off_block(key) and (key in self.given or self.peek(key) is not None):
                self.carry(key, ours)

    def pass_through(self, section: str, ours: str) -> None:
        """The keys of a section that the table says nothing of."""
        if self.given.get(section) in (None, {}):
            self._used.add(section)
        patterns = [each for each in (*self.table.only, *self.table.no_effect) if each.startswith(section)]
        for name, value in under(self.given, section).items():
            key = f"{section}.{name}"
            is_in_table = any(covers(pattern, key) for pattern in patterns)
            if value is None or key in self._used or is_in_table:
                continue
            self.set(f"{ours}.{name}", self.get(key), key)
            # Our check of a nested option names only its first part.
            option = name.partition(".")[0]
            self.origins.setdefault(f"{ours}.{option}", key)

    def refuse(self, key: str, reason: str, *allowed: object) -> None:
        """`allowed` are the values that would convert. A key keeps its first refusal."""
        value = self.peek(key)
        is_absent = value is None and key not in self.given
        name = self.own_name(key)
        setting = name if is_absent or mark_in(value) else f"{name}={_shown(value):.80}"
        sentence = reason if reason.endswith("?") else f"{reason}."
        remedy = f" It converts as {' or '.join(map(_shown, allowed))}." if allowed else ""
        self.refusals.setdefault(key, f"{setting}: {sentence}{remedy}")

    def classify_the_rest(self) -> list[str]:
        """Of the settings that nothing has read: refuses what it must, and gives those that have no effect."""
        without_effect = set(self._without_effect)
        for key, value in self.given.items():
            if key in self._used or key in self.refusals:
                continue
            block = self._switched_off_block(key)
            restriction = self._restriction_on(key)
            if block:
                # A block's keys are listed as one, where it has a plain name.
                without_effect.add(self.own_name(key if key == block or "*" in block else f"{block}.*"))
            elif restriction and not self._obeys(key, restriction):
                self.refuse(key, restriction.reason, *restriction.allowed)
            elif restriction or self._is_harmless(key, value):
                without_effect.add(self.own_name(key))
            elif len(self.refusals) < MOST_REFUSALS:
                name = self.own_name(key)
                known = [self.own_name(each) for each in self.table.keys if "*" not in each]
                self.refusals[key] = f"{name}: this is not a known key of {self.table.name}.{nearest(name, known)}"
        return sorted(without_effect)

    def _restriction_on(self, key: str) -> Restriction | None:
        for pattern, restriction in self.table.only.items():
            if covers(pattern, key):
                return restriction
        return None

    def _obeys(self, key: str, restriction: Restriction) -> bool:
        if self.given[key] in (None, {}, []):
            return True
        # `get` refuses an unknown value itself, so its stand-in is one that passes.
        value = self.get(key, default=restriction.allowed[0])
        return as_number(value) in restriction.allowed

    def _is_harmless(self, key: str, value: object) -> bool:
        is_empty_section = value in (None, {}) and any(each.startswith(f"{key}.") for each in self.table.keys)
        return is_empty_section or key in self.table.defaults or any(covers(each, key) for each in self.table.no_effect)

    def _switched_off_block(self, key: str) -> str:
        """The block that this key is in, if that is off."""
        for block, switch in self.table.switches.items():
            if covers(block, key) and self._is_off(switch):
                return block
        return ""

    def _is_off(self, switch: str) -> bool:
        """A switch is `key`, `!key` or `key=value`. One whose value is unknown counts as on."""
        key, _, wanted = switch.lstrip("!").partition("=")
        value = self.peek(key)
        if mark_in(value):
            return False
        holds = value == wanted if wanted else bool(value)
        return holds if switch.startswith("!") else not holds

    def _checked[T](self, key: str, value: T, is_right: bool, wanted: str) -> T | None:
        if is_right or value is None:
            return value
        self.refuse(key, f"it must be {wanted}")
        return None


def _renamed(key: str, new_names: dict[str, str]) -> str:
    """By the first of these sections that it is in."""
    for section, new_name in new_names.items():
        if covers(section, key):
            return new_name + key.removeprefix(section)
    return key


def _shown(value: object) -> str:
    if isinstance(value, str) and value and value.isprintable():
        return value
    return json.dumps(value, default=str)
