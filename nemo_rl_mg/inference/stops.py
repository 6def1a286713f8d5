"""What ends a response before its limit: a stop token, or a request's stop string."""

from functools import cached_property
from typing import Any

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.tokenizer import load_tokenizer
from nemo_rl_mg.models.tokenizer import tokenizer_folder


class Stops:
    def __init__(self, recipe: Recipe, ids: set[int]) -> None:
        self.ids = ids
        self._model = recipe.model

    def ends(self, response: list[int], strings: tuple[str, ...]) -> bool:
        """Whether its newest token ends it. Ask after each."""
        if response[-1] in self.ids:
            return True
        if not strings:
            return False
        # A token has at least one byte. The one more is for a tokenizer that drops a first token's leading space.
        window = max(len(string.encode()) for string in strings) + 1
        tail = self._tokenizer.decode(response[-window:], skip_special_tokens=False)
        return any(string in tail for string in strings)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(tokenizer_folder(self._model))
