"""The one place where text becomes tokens."""

import logging
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.messages import Message, Messages, is_trained_reply, read_messages
from nemo_rl_mg.data.template import QUESTION, Template
from nemo_rl_mg.data.template_checks import USUAL_ROLES, check_own_template, check_role, warn_of_unread_options
from nemo_rl_mg.data.tokenizer import load_tokenizer, read_stop_ids
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

HARMONY_END = "<|end|>"  # gpt-oss ends a reply with <|return|>, which its template then rewrites as this
CHARACTERS_PER_TOKEN = 8  # more than most text has
CUT_TOKENS = 1000  # far more than cutting a text can add to its tokens
NAME_A_TEMPLATE = "Give a Jinja file in data.chat_template, or name a chat model in model.tokenizer to take its own."
SPELT_LINE_BREAK = re.compile(r"\\n(?![a-z])")  # not the start of a LaTeX command


class Chat:
    """Except for `format_prompt`, it takes messages as `read_messages` gives them."""

    def __init__(
        self, folder: Path, options: Data, stop_strings: tuple[str, ...] = (), key: str = "model.name"
    ) -> None:
        """`key` is the recipe's key that named the folder."""
        self._options = options
        self.tokenizer = load_tokenizer(folder, key)
        self._set_template(key)
        self._checked_roles = set(USUAL_ROLES)
        self.stop_ids = read_stop_ids(folder, self.tokenizer.eos_token_id)

        # A stop string that is a special token, such as <|im_end|>, closes a turn just as the EOS token does.
        added = self.tokenizer.added_tokens_decoder
        special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        self.stop_ids |= {special_ids[string] for string in stop_strings if string in special_ids}
        self.stop_strings = tuple(string for string in stop_strings if string not in special_ids)
        for string in filter(SPELT_LINE_BREAK.search, stop_strings):
            log.warning('generation.stop: %s has a backslash and an n. For a line break, write ["\\n"].', string)

    def _set_template(self, key: str) -> None:
        variables = self._options.chat_template_options
        if not self._options.chat_template:
            if variables:
                log.warning("With data.chat_template=false, nothing reads %s.", ", ".join(variables))
            return
        if isinstance(self._options.chat_template, str):
            self.tokenizer.chat_template = self._options.chat_template
            check_own_template(self.tokenizer, variables)
        elif not self.tokenizer.chat_template:
            raise InputError(
                f"{key} has no chat template. {NAME_A_TEMPLATE} "
                "If your prompts are text and not messages, data.chat_template=false uses them as they are."
            )
        warn_of_unread_options(self.tokenizer, variables)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.stop_ids, self._options.chat_template_options)

    def is_understood_by(self, other: "Chat") -> bool:
        """Whether each of our tokens has the same id there. It may have more tokens, such as those for thinking."""
        return bool(self.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items())

    def format_prompt(self, prompt: str | Messages) -> str | Messages:
        """With the recipe's prompt template and system prompt."""
        if not self._options.chat_template:
            if not isinstance(prompt, str):
                raise InputError(f"a prompt of messages {self._needs_a_template()}")
            return self._apply_prompt_template(prompt)

        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else read_messages(prompt)
        self._check_roles(messages)
        user_messages = [message for message in messages if message["role"] == "user"]
        if user_messages:
            last = user_messages[-1]
            last["content"] = self._apply_prompt_template(last["content"])
        system_prompt = self._options.system_prompt
        if system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system_prompt})
        return messages

    def encode(self, prompt: str | Messages, tools: Tools | None = None, most: int | None = None) -> np.ndarray:
        """Plain text is the user's own rendering, so it may spell special tokens.

        It gets the tokenizer's BOS token, unless it starts with one. A template writes its own. `most` is as below.
        """
        if isinstance(prompt, str):
            bos = self.tokenizer.bos_token
            has_bos = bool(bos) and prompt.startswith(bos)
            return _up_to(most, prompt, partial(self._tokenize, add_special_tokens=not has_bos))
        if prompt[-1]["role"] == "assistant":
            raise InputError("its messages end with the assistant's, so there is nothing to reply to.")
        return self.tokenize_rendered(self.template.render(prompt, tools), most)

    def tokenize_rendered(self, text: str, most: int | None = None) -> np.ndarray:
        """`text` is from `template`. Text of far more than `most` tokens gives only enough of them to show that."""
        special_tokens = self.template.special_tokens
        if not special_tokens.has_escapes(text):
            return _up_to(most, text, self._tokenize)
        _check_unicode(text)
        return _up_to(most, text, lambda part: np.array(special_tokens.encode(part), dtype=np.int32))

    def tokenize_after_reply(self, text: str, last_id: int, most: int | None = None) -> np.ndarray:
        """`text` is from `template.render_after_reply`, for a reply that ended in `last_id`.

        text                    <end><tool>42<end><assistant>
        after a reply cut off   <end><tool>42<end><assistant>
        after one that ended         <tool>42<end><assistant>
        """
        ids = self.tokenize_rendered(text, most)
        if last_id not in self.stop_ids:
            return ids
        first = self._first_after_whitespace(ids)
        if first is None:
            return ids
        token = int(ids[first])
        is_an_end = token in self.stop_ids or self.tokenizer.convert_ids_to_tokens(token) == HARMONY_END
        # Where a role's token is what ends a reply, one that the model did not choose must stay.
        if token == last_id or (is_an_end and self.template.closes_replies):
            return ids[first + 1 :]
        return ids

    def without_repeated_stop(self, text: str, reply_ids: np.ndarray) -> str:
        """`text` is what follows a reply. If that ended in "\\nUser:", the template need not write it again."""
        for string in self.stop_strings:
            if text.startswith(string) and self.decode(reply_ids, markup=True).endswith(string):
                return text.removeprefix(string)
        return text

    def encode_turns(
        self, prompt: str | Messages, completion: Messages, tools: Tools | None, most: int | None = None
    ) -> list[np.ndarray]:
        """What follows a prompt: a reply, what comes before the next, that reply, and so on.

        They are the tokens of an episode in which the model gave these replies, so no turn is rewritten later.
        Far more than `most` tokens give only enough of them to show that.
        """
        if isinstance(prompt, str):
            if len(completion) > 1 or completion[0].get("tool_calls"):
                raise InputError(f"a completion of several messages, or with tool calls, {self._needs_a_template()}")
            return [self._encode_plain_reply(completion[0]["content"], most)]

        self._check_roles(completion)
        turns: list[np.ndarray] = []
        last_reply = 0
        for index, message in enumerate(completion):
            if not is_trained_reply(message):
                continue
            if turns:
                news = completion[last_reply + 1 : index]
                between = self.template.render_after_reply(prompt, completion[last_reply], news, tools)
                turns.append(self.tokenize_after_reply(between, last_id=turns[-1][-1], most=most))
            turns.append(self._encode_reply([*prompt, *completion[:index]], message, tools, most))
            last_reply = index
            if is_cut(sum(map(len, turns)), most):
                break
        return turns

    def decode(self, ids: np.ndarray, markup: bool = False) -> str:
        """Without a last stop token. `markup` keeps special tokens, with which some models write tool calls."""
        if len(ids) > 0 and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return str(self.tokenizer.decode(ids, skip_special_tokens=not markup))

    def _check_roles(self, messages: Messages) -> None:
        for message in messages:
            if message["role"] not in self._checked_roles:
                check_role(self.template, message["role"])
                self._checked_roles.add(message["role"])

    def _needs_a_template(self) -> str:
        advice = "Set it to true." if self.tokenizer.chat_template else f"The model has none. {NAME_A_TEMPLATE}"
        return f"needs data.chat_template. {advice}"

    def _apply_prompt_template(self, text: str) -> str:
        template = self._options.prompt_template or "{prompt}"
        return template.replace("{prompt}", text)  # not `format`, which would take the braces of \boxed{} for a field

    def _encode_plain_reply(self, text: str, most: int | None) -> np.ndarray:
        """It may end itself. A stop token before its end does not cut it short."""
        ids = _up_to(most, text, self._tokenize)
        if is_cut(len(ids), most):
            return ids
        up_to_stop = self._up_to_last_stop(ids)
        if up_to_stop is not None and not self.decode(ids[len(up_to_stop) :]).strip():
            return up_to_stop
        return np.append(ids, self._eos_id())

    def _encode_reply(self, history: Messages, reply: Message, tools: Tools | None, most: int | None) -> np.ndarray:
        ids = self.tokenize_rendered(self.template.render_reply(history, reply, tools), most)
        if is_cut(len(ids), most):
            return ids
        up_to_stop = self._up_to_last_stop(ids)
        if up_to_stop is not None:
            return up_to_stop
        return np.append(ids, self._closing_id(history, reply, tools))

    def _closing_id(self, history: Messages, reply: Message, tools: Tools | None) -> np.int32:
        """For a reply that the template has not closed: the next role's token, if that is one at which models stop."""
        calls = reply.get("tool_calls")
        next_message = {"role": "tool", "content": "?", "tool_call_id": calls[-1].get("id", "")} if calls else QUESTION
        try:
            ids = self.tokenize_rendered(self.template.render_after_reply(history, reply, [next_message], tools))
        except InputError:  # a template of one turn
            return self._eos_id()
        first = self._first_after_whitespace(ids)
        if first is not None and ids[first] in self.stop_ids:
            return np.int32(ids[first])
        return self._eos_id()

    def _eos_id(self) -> np.int32:
        if self.tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end token to close its reply with.")
        return np.int32(self.tokenizer.eos_token_id)

    def _first_after_whitespace(self, ids: np.ndarray) -> int | None:
        """A template may write one token of whitespace before a reply's end."""
        for index in range(min(2, len(ids))):
            if ids[index] in self.stop_ids or self.decode(ids[index : index + 1], markup=True).strip():
                return index
        return None

    def _up_to_last_stop(self, ids: np.ndarray) -> np.ndarray | None:
        stop_positions = np.flatnonzero(np.isin(ids, list(self.stop_ids)))
        return ids[: stop_positions[-1] + 1] if len(stop_positions) > 0 else None

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        _check_unicode(text)
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return np.array(ids, dtype=np.int32)


def is_cut(tokens: int, most: int | None) -> bool:
    """Whether a text that gave so many tokens may have more."""
    return most is not None and tokens > most + CUT_TOKENS


def count_in_words(tokens: int, most: int) -> str:
    return f"at least {tokens}" if is_cut(tokens, most) else str(tokens)


def _up_to(most: int | None, text: str, tokenize: Callable[[str], np.ndarray]) -> np.ndarray:
    """A tokenizer takes seconds and gigabytes over a huge text. So ever longer beginnings of it are tried first."""
    if most is not None:
        characters = CHARACTERS_PER_TOKEN * (most + CUT_TOKENS)
        while characters < len(text):
            ids = tokenize(text[:characters])
            if is_cut(len(ids), most):
                return ids
            characters *= 2
    return tokenize(text)


def _check_unicode(text: str) -> None:
    """The tokenizer's own error would not say what is wrong."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("its text has half of a Unicode surrogate pair.") from error
