"""The one place where text becomes tokens."""

import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.columns import Message, Messages
from nemo_rl_mg.errors import InputError

Tools = list[Any]  # as `apply_chat_template` takes them: JSON schemas, or functions

REPLY_PLACEHOLDER = "stand-in-for-the-sampled-reply"


class Chat:
    def __init__(self, folder: Path, options: Data) -> None:
        self._options = options
        self.tokenizer = _load_tokenizer(folder)
        if options.chat_template and not self.tokenizer.chat_template:
            raise InputError(
                "model.name has no chat template. Set data.chat_template=false, to use prompts as they are."
            )
        self.stop_ids = _read_stop_ids(folder, self.tokenizer.eos_token_id)

    def is_understood_by(self, other: "Chat") -> bool:
        """Whether each of our tokens has the same id there. It may have more tokens, such as those for thinking."""
        return bool(self.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items())

    def format_prompt(self, prompt: str | Messages) -> str | Messages:
        """With the recipe's prompt template and system prompt."""
        if not self._options.chat_template:
            if not isinstance(prompt, str):
                raise InputError("a prompt of messages needs data.chat_template.")
            return self._apply_prompt_template(prompt)

        if isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}]
        else:
            messages = [dict(message) for message in prompt]  # copies, since one is about to change
        user_messages = [message for message in messages if message["role"] == "user"]
        if user_messages:
            last = user_messages[-1]
            last["content"] = self._apply_prompt_template(last["content"])
        system_prompt = self._options.system_prompt
        if system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system_prompt})
        return messages

    def encode(self, prompt: str | Messages, tools: Tools | None = None) -> np.ndarray:
        """A template writes its own BOS token. Plain text gets the tokenizer's, unless it starts with one."""
        if isinstance(prompt, str):
            bos = self.tokenizer.bos_token
            has_bos = bool(bos) and prompt.startswith(bos)
            return self._tokenize(prompt, add_special_tokens=not has_bos)
        if prompt[-1]["role"] == "assistant":
            raise InputError("its messages end with the assistant's, so there is nothing to reply to.")
        return self._tokenize(self._render(prompt, tools))

    def encode_after_reply(self, history: Messages, last_id: int, news: Messages, tools: Tools | None) -> np.ndarray:
        """What the template puts between a reply that ended in `last_id` and the next, with the messages `news`.

        Nothing that was sampled is ever rendered again: a template may rewrite earlier turns, as by dropping their
        thinking, and text may not tokenize to the ids that it came from. So a placeholder is rendered for the reply:

            rendered                <user>Q<end><assistant>PLACEHOLDER<end><tool>42<end><assistant>
            after a reply cut off                                     <end><tool>42<end><assistant>
            after one that ended                                           <tool>42<end><assistant>
        """
        placeholder = {"role": "assistant", "content": REPLY_PLACEHOLDER}
        text = self._render([*history, placeholder, *news], tools)
        _, found, after_reply = text.partition(REPLY_PLACEHOLDER)
        if not found:
            raise InputError(
                "model.name: its chat template leaves earlier replies out, so it can't have several turns."
            )
        ids = self._tokenize(after_reply)
        if last_id in self.stop_ids:  # the reply has ended its turn itself
            return self._without_leading_stop(ids)
        return ids

    def encode_turns(self, prompt: str | Messages, completion: Messages, tools: Tools | None) -> list[np.ndarray]:
        """What follows a prompt: a reply, what comes before the next, that reply, and so on.

        They are the tokens of an episode in which the model gave these replies, so no turn is rewritten later.
        """
        if isinstance(prompt, str):
            if len(completion) > 1 or completion[0].get("tool_calls"):
                raise InputError("a completion of several messages, or with tool calls, needs data.chat_template.")
            return [self._end_with_stop(self._tokenize(completion[0]["content"]))]

        turns: list[np.ndarray] = []
        since_last_reply: Messages = []
        for index, message in enumerate(completion):
            if message["role"] != "assistant":
                since_last_reply.append(message)
                continue
            if turns:
                last_id = turns[-1][-1]
                turns.append(self.encode_after_reply(prompt, last_id, since_last_reply, tools))
            history = [*prompt, *completion[:index]]
            turns.append(self._encode_reply(history, message, tools))
            since_last_reply = []
        return turns

    def decode(self, ids: np.ndarray, markup: bool = False) -> str:
        """Without a last stop token. `markup` keeps special tokens, with which some models write tool calls."""
        if len(ids) > 0 and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=not markup))

    def _apply_prompt_template(self, text: str) -> str:
        template = self._options.prompt_template or "{prompt}"
        return template.replace("{prompt}", text)  # not `format`, which would take the braces of \boxed{} for a field

    def _encode_reply(self, history: Messages, reply: Message, tools: Tools | None) -> np.ndarray:
        """What the model would have to sample after this history, to give this reply."""
        without_reply = self._render(history, tools)
        with_reply = self._render([*history, reply], tools, add_generation_prompt=False)
        if with_reply.startswith(without_reply):
            text = with_reply.removeprefix(without_reply)
        elif reply.get("tool_calls"):
            raise InputError(
                "the chat template writes its tool calls in a way that does not follow from its own prompt."
            )
        else:  # some templates open a reply with more than they write for a finished one
            text = str(reply["content"])
        return self._end_with_stop(self._tokenize(text))

    def _without_leading_stop(self, ids: np.ndarray) -> np.ndarray:
        """A template may write one token of whitespace before it, which goes too."""
        for index, token in enumerate(ids[:2]):
            if token in self.stop_ids and not self.decode(ids[:index]).strip():
                return ids[index + 1 :]
        return ids

    def _end_with_stop(self, ids: np.ndarray) -> np.ndarray:
        """Up to its last stop token, which is added if it has none."""
        stop_positions = np.flatnonzero(np.isin(ids, list(self.stop_ids)))
        if len(stop_positions) > 0:
            return ids[: stop_positions[-1] + 1]
        if self.tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end token to close its reply with.")
        return np.append(ids, np.int32(self.tokenizer.eos_token_id))

    def _render(self, messages: Messages, tools: Tools | None, add_generation_prompt: bool = True) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        options |= self._options.chat_template_options
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses it: {error}") from error

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        try:
            text.encode()  # the tokenizer's own error would not say what is wrong
        except UnicodeEncodeError as error:
            raise InputError("its text has half of a Unicode surrogate pair.") from error
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, dtype=np.int32)


def _load_tokenizer(folder: Path) -> Any:
    """Where `transformers` knows the model or its tokenizer only by the folder's own code, tokenizer.json serves."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaders: list[Any] = [AutoTokenizer]
    if (folder / "tokenizer.json").exists():
        loaders.append(PreTrainedTokenizerFast)
    errors = []
    for loader in loaders:
        try:
            return loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            errors.append(error)
    raise InputError(
        f"model.name: {folder} has no tokenizer that loads: {errors[0]}\n"
        "A model's own code is never run, so a tokenizer that is code needs a tokenizer.json in its place."
    ) from errors[0]


def _read_stop_ids(folder: Path, tokenizer_eos_id: int | None) -> set[int]:
    """Every EOS id that the model names anywhere. A chat model often ends a turn with another than its tokenizer's."""
    stop_ids = [tokenizer_eos_id]
    for file in (folder / "config.json", folder / "generation_config.json"):
        if not file.exists():
            continue
        config = json.loads(file.read_bytes())
        for section in (config, config.get("text_config", {})):
            eos = section.get("eos_token_id")
            stop_ids += eos if isinstance(eos, list) else [eos]
    return {token for token in stop_ids if token is not None}
