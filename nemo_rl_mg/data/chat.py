"""The one place where text becomes tokens."""

import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.columns import Messages
from nemo_rl_mg.errors import InputError

STAND_IN = "stand-in-for-the-sampled-reply"


class Chat:
    def __init__(self, folder: Path, options: Data) -> None:
        from transformers import AutoTokenizer

        self._options = options
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise InputError(f"model.name: {folder} has no tokenizer that loads: {error}") from error
        if options.chat_template and not self.tokenizer.chat_template:
            raise InputError(
                "model.name has no chat template. Set data.chat_template=false, to use prompts as they are."
            )
        self.stop_ids = {self.tokenizer.eos_token_id} - {None}
        for file in (folder / "config.json", folder / "generation_config.json"):
            ids = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
            self.stop_ids |= set(ids if isinstance(ids, list) else [ids]) - {None}

    def is_understood_by(self, other: "Chat") -> bool:
        """It may have more tokens, such as those for thinking."""
        return bool(self.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items())

    def format_prompt(self, prompt: str | Messages) -> str | Messages:
        """With the recipe's prompt template and system prompt."""
        template, system = self._options.prompt_template or "{prompt}", self._options.system_prompt
        if not self._options.chat_template:
            if not isinstance(prompt, str):
                raise InputError("a prompt of messages needs data.chat_template.")
            return template.replace("{prompt}", prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
        for message in [message for message in messages if message["role"] == "user"][-1:]:
            message["content"] = template.replace("{prompt}", message["content"])
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def encode(self, prompt: str | Messages, tools: list[Any] | None = None) -> np.ndarray:
        """A template writes its own BOS token. Plain text gets the tokenizer's, unless it starts with one."""
        if isinstance(prompt, str):
            return self._ids(prompt, special=not prompt.startswith(self.tokenizer.bos_token or "\0"))
        if prompt[-1]["role"] == "assistant":
            raise InputError("its messages end with the assistant's, so there is nothing to reply to.")
        return self._ids(self._render(prompt, tools))

    def encode_after_reply(
        self, history: Messages, last_id: int, news: Messages, tools: list[Any] | None
    ) -> np.ndarray:
        """What the template puts between a reply and the next. Nothing that was sampled is ever rendered again."""
        text = self._render([*history, {"role": "assistant", "content": STAND_IN}, *news], tools)
        if STAND_IN not in text:
            raise InputError(
                "model.name: its chat template leaves earlier replies out, so it can't have several turns."
            )
        ids = self._ids(text.partition(STAND_IN)[2])
        # The reply has ended its turn itself.
        ends = [at for at, id_ in enumerate(ids[:2]) if id_ in self.stop_ids and not self.decode(ids[:at]).strip()]
        return ids[ends[0] + 1 :] if ends and last_id in self.stop_ids else ids

    def encode_turns(self, prompt: str | Messages, completion: Messages, tools: list[Any] | None) -> list[np.ndarray]:
        """What follows a prompt: a reply, what comes before the next, that reply, and so on.

        They are the tokens of an episode in which the model gave these replies, so no turn is rewritten later.
        """
        if isinstance(prompt, str):
            if len(completion) > 1 or completion[0].get("tool_calls"):
                raise InputError("a completion of several messages, or with tool calls, needs data.chat_template.")
            return [self._ended(self._ids(completion[0]["content"]))]
        turns: list[np.ndarray] = []
        replies = [at for at, message in enumerate(completion) if message["role"] == "assistant"]
        for previous, at in zip([-1, *replies], replies, strict=False):
            if turns:
                turns.append(self.encode_after_reply(prompt, turns[-1][-1], completion[previous + 1 : at], tools))
            before = self._render([*prompt, *completion[:at]], tools)
            after = self._render([*prompt, *completion[: at + 1]], tools, add_generation_prompt=False)
            # Some templates open a reply with more than they write for a finished one.
            turns.append(
                self._ended(self._ids(after[len(before) :] if after.startswith(before) else _plain(completion[at])))
            )
        return turns

    def decode(self, ids: np.ndarray, markup: bool = False) -> str:
        """`markup` keeps special tokens, with which some models write tool calls."""
        ids = ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=not markup))

    def _ended(self, ids: np.ndarray) -> np.ndarray:
        """Up to its last stop token, which is added if it has none."""
        if len(ends := np.flatnonzero(np.isin(ids, list(self.stop_ids)))):
            return ids[: ends[-1] + 1]
        if self.tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end token to close its reply with.")
        return np.append(ids, np.int32(self.tokenizer.eos_token_id))

    def _render(self, messages: Messages, tools: list[Any] | None, add_generation_prompt: bool = True) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options | self._options.chat_template_options))
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses it: {error}") from error

    def _ids(self, text: str, special: bool = False) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("its text has half of a Unicode surrogate pair.") from error
        return np.array(self.tokenizer.encode(text, add_special_tokens=special, verbose=False), dtype=np.int32)


def _plain(reply: dict[str, Any]) -> str:
    if reply.get("tool_calls"):
        raise InputError("the chat template writes its tool calls in a way that does not follow from its own prompt.")
    return str(reply["content"])
