"""YAML as OmegaConf reads it, but within limits, and with no look at what is inside a string."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

MOST_CHARACTERS = 1 << 20
MOST_VALUES = 20_000
DEEPEST = 32

MERGE_TAG = "tag:yaml.org,2002:merge"
FLOAT_TAG = "tag:yaml.org,2002:float"
DATE_TAG = "tag:yaml.org,2002:timestamp"
WITH_EXPONENT = re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$")  # YAML 1.1 takes 1e-8 for text


class _Loader(yaml.CSafeLoader):
    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        if is_unquoted and WITH_EXPONENT.match(value):
            return FLOAT_TAG
        tag: str = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag == DATE_TAG else tag

    def construct_document(self, node: yaml.Node) -> Any:
        self._refuse_repeated_keys(node)  # first, since merging an alias into a mapping repeats keys on purpose
        return super().construct_document(node)

    def _refuse_repeated_keys(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._refuse_repeated_keys(item)
        if isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                if key.tag != MERGE_TAG and isinstance(key.value, Hashable):
                    if key.value in names:
                        raise yaml.MarkedYAMLError(None, None, f"found duplicate key {key.value}", key.start_mark)
                    names.add(key.value)
                self._refuse_repeated_keys(value)


class YamlReader:
    """All that one reader reads counts towards the same limits. An alias counts as what it stands for."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def read(self, text: str | bytes) -> Any:
        """Raises ValueError or YAMLError."""
        self._measure(text)
        return yaml.load(text, _Loader)

    def _measure(self, text: str | bytes) -> None:
        """From the parser's events, before anything is built. libyaml would crash on building what nests too deep."""
        sizes: dict[str | None, tuple[int, int]] = {}  # of each anchor: its values and its characters
        open_collections: list[tuple[str | None, int, int]] = []  # each one's anchor, and the counts before it
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = (1, len(event.value))
                self._add(1, len(event.value))
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == anchor for anchor, _, _ in open_collections):
                    raise ValueError(f"the alias *{event.anchor} is inside what it stands for.")
                self._add(*sizes.get(event.anchor, (0, 0)))  # the loader names one that has no anchor
            elif isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, self._values, self._characters))
                self._add(1, 0)
                if len(open_collections) > DEEPEST:
                    raise ValueError(f"a recipe may nest at most {DEEPEST} deep.")
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values_before, characters_before = open_collections.pop()
                sizes[anchor] = (self._values - values_before, self._characters - characters_before)

    def _add(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise ValueError(
                f"with its defaults and aliases, a recipe may have at most {MOST_VALUES:,} keys and values, "
                f"and {MOST_CHARACTERS:,} characters."
            )
