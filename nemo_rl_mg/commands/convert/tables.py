"""What is known of a source's keys. The YAML files beside this one hold it, in these sections:

carried    key: [its default, our key]
read       key: its default. Code works out what they mean; one that it has no need of has no effect.
only       reason: {pattern: the values that convert}
switches   pattern: the key that turns those settings on
no_effect  patterns

In a pattern, `*` is any text and `a|b` is either name. A pattern also covers the keys below it.
"""

import fnmatch
import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_mg.commands.convert.values import Values, flatten, parse_yaml


class Restriction(NamedTuple):
    allowed: list[Any]  # the values that convert
    reason: str


@dataclass(frozen=True)
class Table:
    name: str
    defaults: Values
    carried: dict[str, str]
    only: dict[str, Restriction]
    switches: dict[str, str]
    no_effect: list[str]

    @property
    def keys(self) -> list[str]:
        return [*self.defaults, *self.only, *self.switches, *self.no_effect]


@cache
def load_table(file: str) -> Table:
    table = parse_yaml(Path(__file__).with_name(file).read_text())

    defaults = {}
    carried = {}
    for key, (default, our_key) in flatten(table["carried"]).items():
        defaults[key] = default
        carried[key] = our_key
    defaults.update(flatten(table["read"]))

    only = {}
    for reason, patterns in table["only"].items():
        for pattern, allowed in flatten(patterns).items():
            for key in _alternatives(pattern):
                only[key] = Restriction(allowed, reason)

    switches = {}
    for pattern, switch in table["switches"].items():
        for key in _alternatives(pattern):
            switches[key] = switch

    no_effect = []
    for section, names in flatten(table["no_effect"]).items():
        for name in names.split():
            no_effect += _alternatives(f"{section}.{name}".lstrip("."))

    return Table(table["name"], defaults, carried, only, switches, no_effect)


def covers(pattern: str, key: str) -> bool:
    if "*" not in pattern:
        return key == pattern or key.startswith(f"{pattern}.")
    return fnmatch.fnmatchcase(key, pattern) or fnmatch.fnmatchcase(key, f"{pattern}.*")


def _alternatives(pattern: str) -> list[str]:
    """`a|b.c` gives `a.c` and `b.c`."""
    choices = [part.split("|") for part in pattern.split(".")]
    return [".".join(names) for names in itertools.product(*choices)]
