"""A source's settings while they are converted. Each ends up carried over, without effect, or refused."""

import json
from collections.abc import Mapping
from typing import Any

from nemo_rl_mg.commands.convert.tables import Table, covers
from nemo_rl_mg.commands.convert.unknowns import explain_mark, mark_in
from nemo_rl_mg.commands.convert.values import Interpolator, Values, as_number, flatten, is_number, under
from nemo_rl_mg.errors import nearest


class Source:
    def __init__(self, given: Values, table: Table) -> None:
        interpolator = Interpolator(table.defaults | given)
        self.table, self._interpolator = table, interpolator
        self.given = {name: leaf for key in given for name, leaf in flatten(interpolator.value(key), key).items()}
        self.ours: Values = {"cluster.device": "cuda"}
        self.origins: dict[str, str] = {}  # our key, and the source's that gave it
        self.notes: list[str] = []
        self.refusals: dict[str, str] = {}
        self._used = set[str]()

    def peek(self, key: str, default: Any = None) -> Any:
        """Without counting it as carried over."""
        if key in self.given:
            return self.given[key]
        return self._interpolator.value(key) if self.table.defaults.get(key) is not None else default

    def get(self, key: str, default: Any = None) -> Any:
        self._used.add(key)
        if mark := mark_in(value := self.peek(key, default)):
            self.refuse(key, f"{explain_mark(mark)}. Give its value")
            return default
        return value

    def label(self, key: str) -> str | None:
        """A name for the logs, which is left out if it is unknown."""
        return None if self.peek(key) is None or mark_in(self.peek(key)) else str(self.get(key))

    def first_given(self, *keys: str) -> str:
        """For a setting that has had several names."""
        return next((key for key in keys if self.given.get(key) is not None), keys[0])

    def flag(self, key: str) -> bool:
        return self._checked(key, value := self.get(key), isinstance(value, bool), "true or false") is True

    def number(self, key: str) -> float:
        """Null is 0."""
        return self._checked(key, value := as_number(self.get(key)), is_number(value), "a number") or 0

    def count(self, key: str) -> int:
        """Null is 1."""
        value = as_number(self.get(key))
        return int(self._checked(key, value, is_number(value) and value >= 1 and not value % 1, "1 or more") or 1)

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked(key, value := self.get(key, default), isinstance(value, str), "text") or ""

    def choice[T](self, key: str, meanings: Mapping[Any, T]) -> T:
        value = self.get(key)
        if isinstance(value, list | dict) or value not in meanings:
            self.refuse(key, "that has no counterpart here", *meanings)
            return next(iter(meanings.values()))
        return meanings[value]

    def set(self, ours: str, value: Any, origin: str = "") -> None:
        self.ours[ours] = value
        self.origins |= {ours: origin} if origin else {}

    def set_all(self, section: str, **values: Any) -> None:
        self.ours |= {f"{section}.{name}": value for name, value in values.items()}

    def carry(self, key: str, ours: str) -> None:
        """As it is. Our schema checks it."""
        value = self.get(key)
        if not ours.startswith(("model.name", "data.")) and is_number(number := as_number(value)):
            value = number if number % 1 else int(number)  # `div` gives 2.0
        self.set(ours, value, key)

    def carry_table(self) -> None:
        for key, ours in self.table.carried.items():
            if not self._switched_off(key) and (key in self.given or self.peek(key) is not None):
                self.carry(key, ours)

    def pass_through(self, section: str, ours: str) -> None:
        """The keys of a section that the table says nothing of."""
        self._used |= {section} if self.given.get(section) in (None, {}) else set()
        patterns = [*self.table.only, *self.table.no_effect]
        for name, value in under(self.given, section).items():
            key = f"{section}.{name}"
            if value is not None and key not in self._used and not any(covers(each, key) for each in patterns):
                self.set(f"{ours}.{name}", self.get(key), key)
                self.origins.setdefault(f"{ours}.{name.partition('.')[0]}", key)

    def refuse(self, key: str, reason: str, *values: Any) -> None:
        value = self.peek(key)
        setting = key if mark_in(value) or (value is None and key not in self.given) else f"{key}={_shown(value):.80}"
        remedy = f" It converts as {' or '.join(map(_shown, values))}." if values else ""
        self.refusals.setdefault(key, f"{setting}: {reason}.{remedy}")

    def classify_the_rest(self) -> list[str]:
        """Refuses what it must, and gives the settings that have no effect."""
        idle = set()
        for key, value in self.given.items():
            if key in self._used or key in self.refusals:
                continue
            only = next((rule for pattern, rule in self.table.only.items() if covers(pattern, key)), None)
            if block := self._switched_off(key):
                idle.add(key if key == block or "*" in block else f"{block}.*")
            elif only and value not in (None, {}, []) and as_number(self.get(key, only[0][0])) not in only[0]:
                self.refuse(key, only[1], *only[0])
            elif only or self._is_harmless(key, value):
                idle.add(key)
            elif len(self.refusals) < 100:  # finding the nearest is slow
                known = [each for each in self.table.keys if "*" not in each]
                self.refusals[key] = f"{key}: this is not a known key of {self.table.name}.{nearest(key, known)}"
        return sorted(idle)

    def _is_harmless(self, key: str, value: Any) -> bool:
        is_empty_section = value in (None, {}) and any(each.startswith(f"{key}.") for each in self.table.keys)
        return is_empty_section or key in self.table.defaults or any(covers(each, key) for each in self.table.no_effect)

    def _switched_off(self, key: str) -> str:
        """The block that this key is in, if that is off. A switch is a key, `!key` or `key=value`."""
        for block, switch in self.table.switches.items():
            if covers(block, key):
                name, _, wanted = switch.lstrip("!").partition("=")
                value = self.peek(name)
                if not mark_in(value) and (value == wanted if wanted else bool(value)) == switch.startswith("!"):
                    return block
        return ""

    def _checked(self, key: str, value: Any, is_right: bool, wanted: str) -> Any:
        if is_right or value is None:
            return value
        self.refuse(key, f"it must be {wanted}")
        return None


def _shown(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, default=str)
