"""Keeps text from becoming a special token. Only the chat template may end a turn or begin one.

A tokenizer can't tell a template's `<end>` from one that a web page spells. So before the template runs, each spelling
in a message is swapped for an escape that no text can guess. Afterwards the two kinds are swapped again:

    message        Turns close with <end>.
    rendered       [tool]Turns close with ESCAPE-0.<end>
    tokenised as   [tool]Turns close with <end>.ALIAS-0      by a copy that knows ALIAS-0, and no longer <end>

It is one call of the tokenizer, since one for each stretch would give some tokenizers' leading space to each.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from nemo_rl_mg.errors import InputError


def pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """The longest first, as a tokenizer matches them."""
    longest_first = sorted(set(spellings), key=len, reverse=True)
    return re.compile("|".join(re.escape(spelling) for spelling in longest_first) or "(?!)")


class SpecialTokens:
    def __init__(self, tokenizer: Any, spellings: set[str]) -> None:
        """`spellings` are all the added tokens that will ever be escaped."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._ids = {token.content: token_id for token_id, token in added.items() if token.content in spellings}
        self._any_spelling = pattern_of(self._ids)
        self._secret = secrets.token_hex(12)
        self._any_escape = re.compile(rf"{self._secret}x(\d+)x")  # letters and digits, which JSON leaves alone

    def escape(self, value: Any, spellings: re.Pattern[str]) -> Any:
        """A copy of text, or of JSON with text anywhere in it."""
        if isinstance(value, str):
            return spellings.sub(lambda match: f"{self._secret}x{self._ids[match[0]]}x", value)
        if isinstance(value, dict):
            return {self.escape(key, spellings): self.escape(inner, spellings) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escape(inner, spellings) for inner in value]
        return value

    def has_escapes(self, rendered: str) -> bool:
        return self._secret in rendered

    def encode(self, rendered: str) -> list[int]:
        """Each escape gets the tokens of plain text."""
        copy, id_of_alias = self._copy_with_aliases
        text = self._any_spelling.sub(lambda match: self._alias(match[0]), rendered)
        text = self._any_escape.sub(lambda match: self._tokenizer.convert_ids_to_tokens(int(match[1])), text)
        ids = copy.encode(text, add_special_tokens=False).ids
        return [id_of_alias.get(token, token) for token in ids]

    def _alias(self, spelling: str) -> str:
        return f"<{self._secret}:{self._ids[spelling]}>"

    @cached_property
    def _copy_with_aliases(self) -> tuple[Tokenizer, dict[int, int]]:
        """With each alias's id in the copy, and the real one."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError("its text spells a special token, and only a tokenizer.json can keep that as text.")
        copy = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        copy.no_padding()
        copy.no_truncation()
        added = self._tokenizer.added_tokens_decoder
        aliases = []
        for spelling, token_id in self._ids.items():
            real = added[token_id]
            aliases.append(AddedToken(self._alias(spelling), lstrip=real.lstrip, rstrip=real.rstrip, normalized=False))
        copy.add_tokens(aliases)
        copy.add_special_tokens([AddedToken(spelling, special=True) for spelling in self._ids])
        copy.encode_special_tokens = True  # which, despite its name, reads their spellings as text
        ids_in_copy = {token.content: token_id for token_id, token in copy.get_added_tokens_decoder().items()}
        return copy, {ids_in_copy[self._alias(spelling)]: token_id for spelling, token_id in self._ids.items()}
