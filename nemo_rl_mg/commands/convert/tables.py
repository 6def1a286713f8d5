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
from typing import Any

from nemo_rl_mg.commands.convert.values import Values, flatten, parse_yaml


@dataclass(frozen=True)
class Table:
    name: str
    defaults: Values
    carried: dict[str, str]
    only: dict[str, tuple[list[Any], str]]
    switches: dict[str, str]
    no_effect: list[str]

    @property
    def keys(self) -> list[str]:
        return [*self.defaults, *self.only, *self.switches, *self.no_effect]


@cache
def load_table(file: str) -> Table:
    table = parse_yaml(Path(__file__).with_name(file).read_text())
    carried = flatten(table["carried"])
    return Table(
        name=table["name"],
        defaults={key: default for key, (default, _) in carried.items()} | flatten(table["read"]),
        carried={key: ours for key, (_, ours) in carried.items()},
        only={
            key: (values, reason)
            for reason, patterns in table["only"].items()
            for pattern, values in flatten(patterns).items()
            for key in _spelt_out(pattern)
        },
        switches={key: switch for pattern, switch in table["switches"].items() for key in _spelt_out(pattern)},
        no_effect=[
            key
            for section, names in flatten(table["no_effect"]).items()
            for name in names.split()
            for key in _spelt_out(f"{section}.{name}".lstrip("."))
        ],
    )


def covers(pattern: str, key: str) -> bool:
    if "*" not in pattern:
        return key == pattern or key.startswith(f"{pattern}.")
    return fnmatch.fnmatchcase(key, pattern) or fnmatch.fnmatchcase(key, f"{pattern}.*")


def _spelt_out(pattern: str) -> list[str]:
    return [".".join(names) for names in itertools.product(*(part.split("|") for part in pattern.split(".")))]
