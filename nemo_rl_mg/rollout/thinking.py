"""Tells a reply's thinking from the rest of it, by the model's own markers and by what its prompt has opened."""

from contextlib import suppress

import numpy as np

from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.template import PLACEHOLDER
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout import harmony
from nemo_rl_mg.thinking import markers_in

PROMPT_END_TOKENS = 64  # enough to hold a template's opening of a think block, and any first words


class ThinkingReader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        added = chat.tokenizer.added_tokens_decoder
        spellings = str(chat.tokenizer.chat_template) + "".join(token.content for token in added.values())
        self.markers = markers_in(spellings)
        self._is_harmony = harmony.MARKER in spellings and "<|message|>" in spellings
        self._special = {token_id: token.content for token_id, token in added.items() if token.special}
        self._openings = (self.markers.opening, self._opening_of_template())

    def split(self, text: str, prompt: np.ndarray) -> tuple[str, str]:
        """Its thinking, and the rest. `text` has its special tokens, since the markers may be among them."""
        if self._is_harmony:
            thinking, answer, _ = harmony.read_harmony(text)
            return thinking, answer
        # vLLM's parsers go by options to know whether a prompt has opened the block. The prompt itself is surer.
        prompt_end = self._chat.decode(prompt[-PROMPT_END_TOKENS:], markup=True)
        return self.markers.split(text, is_open=prompt_end.rstrip().endswith(self._openings))

    def without_special_tokens(self, text: str, ids: np.ndarray) -> str:
        """`text` is a part of what `ids` spell."""
        for token_id in self._special.keys() & set(ids.tolist()):
            text = text.replace(self._special[token_id], "")
        return text

    def _opening_of_template(self) -> str:
        """Some templates go on to write the first words of the thinking: `<think>Okay,`."""
        prompt = ""
        if self._chat.tokenizer.chat_template:
            with suppress(InputError):
                prompt = self._chat.template.render([{"role": "user", "content": PLACEHOLDER}], tools=None)
        after_question = prompt.rpartition(PLACEHOLDER)[2]
        _, opens, in_block = after_question.rpartition(self.markers.opening)
        if opens and self.markers.closing not in in_block:
            return opens + in_block.rstrip()
        return self.markers.opening
