"""Runs a model's chat template, on messages whose text can't become its markup."""

import os
import secrets
from functools import cached_property
from typing import Any

import jinja2

from nemo_rl_mg.data.messages import REASONING_KEYS, Message, Messages, arguments_as_text, tool_call
from nemo_rl_mg.data.special_tokens import SpecialTokens, pattern_of
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.thinking import markers_in

Variables = dict[str, Any]  # for the template, such as `enable_thinking`

PLACEHOLDER = f"reply{secrets.token_hex(12)}"  # which no message can spell, and no token comes from
QUESTION = {"role": "user", "content": "?"}
PLAIN_REPLY = {"role": "assistant", "content": PLACEHOLDER}
STAND_IN_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits


class Template:
    """What it renders may have the escapes of `special_tokens`."""

    def __init__(self, tokenizer: Any, stop_ids: set[int], variables: Variables) -> None:
        self._tokenizer = tokenizer
        self.variables = variables
        self.source = str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder
        self.think_markers = markers_in(self.source + "".join(token.content for token in added.values()))
        stops = {token.content for token_id, token in added.items() if token_id in stop_ids}
        self._any_stop = pattern_of(stops)
        self._last_end_of_call: str | None = None  # what the template wrote after a tool call's arguments

        # DeepSeek's role tokens are added ones that are not called special, so the template is asked what it writes.
        markup = {token.content for token in added.values() if token.content.startswith(("<", "["))}
        plain_turns = self._probe([QUESTION, PLAIN_REPLY, QUESTION])
        roles = {spelling for spelling in markup if spelling in plain_turns} - set(self.think_markers)
        control = {token.content for token in added.values() if token.special} | stops | roles
        # A prompt may teach such markup as <tool_call>, and a reply may use it. A tool's result has no reason to.
        in_results = control | {spelling for spelling in markup if spelling in self.source}
        self.special_tokens = SpecialTokens(tokenizer, in_results)
        self._escaped = pattern_of(control)
        self._escaped_by_role = {
            "assistant": pattern_of(control - set(self.think_markers)),
            "tool": pattern_of(in_results),
        }

    def render(
        self,
        messages: Messages,
        tools: Tools | None,
        variables: Variables | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The recipe's variables win over these."""
        return self._apply(
            [self._prepare(message) for message in messages],
            tools=self.special_tokens.escape(tools, self._escaped),
            add_generation_prompt=add_generation_prompt,
            **self.special_tokens.escape(variables or {}, self._escaped),
        )

    def render_reply(self, history: Messages, reply: Message, tools: Tools | None) -> str:
        """What the model would have to write after this history's prompt, to give this reply."""
        prompt = self.render(history, tools)
        whole = self.render([*history, reply], tools, add_generation_prompt=False)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)

        # A prompt may open a think block, or hold an empty one, that the template leaves out of a finished reply.
        markers = self.think_markers
        before_block, opens, in_block = prompt.rpartition(markers.opening)
        if opens and in_block.strip() in ("", markers.closing) and whole.startswith(before_block):
            answer = whole.removeprefix(before_block).rpartition(markers.closing)[2]
            if in_block.strip():
                return answer.lstrip()
            escaped = self._escape(reply)
            thinking = escaped.get("reasoning_content", "").strip() or markers.split(escaped["content"])[0]
            line_break = in_block if thinking else ""  # as after the opening
            return f"{thinking}{line_break}{markers.closing}{answer}"
        if reply.get("tool_calls"):
            raise InputError(
                "the chat template writes its tool calls in a way that does not follow from its own prompt."
            )
        return str(self._escape(reply)["content"])

    def render_after_reply(
        self, history: Messages, reply: Message, news: Messages, tools: Tools | None, variables: Variables | None = None
    ) -> str:
        """From the end of what the model wrote in `reply` to the start of its next, with the messages `news`.

        The reply itself is not rendered: a template may rewrite it, as by dropping its thinking. A stand-in is:

            rendered   <user>Q<end><assistant>PLACEHOLDER<end><user>Sure?<end><assistant>
            result                                       <end><user>Sure?<end><assistant>

        A template may take a tool's result only after a call, so then the placeholder is the last call's argument:

            rendered   <user>Q<end><assistant><call>{"x": "PLACEHOLDER"}</call><end><tool>42<end><assistant>
            result                                                             <end><tool>42<end><assistant>
        """
        refusals = []
        for stand_in in _stand_ins(reply):
            try:
                text = self.render([*history, stand_in, *news], tools, variables)
            except InputError as error:
                refusals.append(error)
                continue
            _, found, after = text.rpartition(PLACEHOLDER)
            if not found:
                continue
            if "tool_calls" not in stand_in:
                return after
            # Most templates end every call alike, which spares an agent's turn a second rendering of all its tools.
            end_of_call = self._before_stop(after)
            if end_of_call != self._last_end_of_call:
                alone = self.render([*history, stand_in], tools, variables, add_generation_prompt=False)
                end_of_call = self._last_end_of_call = self._before_stop(alone.rpartition(PLACEHOLDER)[2])
            return after.removeprefix(os.path.commonprefix([end_of_call, after]))  # noqa: RUF071 (no path)
        if refusals:
            raise refusals[0]
        raise InputError("the chat template leaves earlier replies out, so it can't have several turns.")

    def _before_stop(self, text: str) -> str:
        return self._any_stop.split(text, maxsplit=1)[0].rstrip()

    def _escape(self, message: Message) -> Message:
        spellings = self._escaped_by_role.get(message["role"], self._escaped)
        escaped: Message = self.special_tokens.escape(message, spellings)
        return escaped

    @cached_property
    def closes_replies(self) -> bool:
        """With a stop token of their own. In GLM's, a reply ends only where the next role's token comes."""
        rendered = self._probe([QUESTION, PLAIN_REPLY], add_generation_prompt=False)
        return bool(self._any_stop.search(rendered.rpartition(PLACEHOLDER)[2]))

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most take a mapping. DeepSeek-V3's fails on one, and some would print it as Python does."""
        as_mapping = tool_call("f", {"x": PLACEHOLDER}, STAND_IN_ID)
        with_mapping, with_text = (
            self._probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], False)
            for call in (as_mapping, _with_text_arguments(as_mapping))
        )
        takes_mapping = PLACEHOLDER in with_mapping and f"{{'x': '{PLACEHOLDER}'}}" not in with_mapping
        return PLACEHOLDER in with_text and not takes_mapping

    def _prepare(self, message: Message) -> Message:
        prepared = self._escape(message)
        if "reasoning_content" in prepared:
            prepared |= dict.fromkeys(REASONING_KEYS, prepared["reasoning_content"])
        if "tool_calls" in prepared and self._takes_arguments_as_text:
            prepared["tool_calls"] = [_with_text_arguments(call) for call in prepared["tool_calls"]]
        return prepared

    def _apply(self, messages: Messages, **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options | {"tokenize": False} | self.variables))
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses it: {error}") from error

    def _probe(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        """Nothing, if it refuses them."""
        try:
            return self._apply(messages, add_generation_prompt=add_generation_prompt)
        except InputError:
            return ""


def _stand_ins(reply: Message) -> list[Message]:
    """The likest first. Llama's template takes only one call, and some write none."""
    if not reply.get("tool_calls"):
        return [PLAIN_REPLY]
    calls = [tool_call(call["function"]["name"], {"x": PLACEHOLDER}, call.get("id")) for call in reply["tool_calls"]]
    calling: Message = {"role": "assistant", "content": ""}
    return [calling | {"tool_calls": calls}, calling | {"tool_calls": calls[-1:]}, PLAIN_REPLY | {"tool_calls": calls}]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments_as_text(call)}}
