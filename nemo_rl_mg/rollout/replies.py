"""Reads sampled tokens as a message: its thinking, its text and its tool calls. vLLM's parsers read the calls."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.messages import Message, tool_call
from nemo_rl_mg.data.tools import Tools, function_of
from nemo_rl_mg.errors import InputError, nearest
from nemo_rl_mg.rollout import harmony
from nemo_rl_mg.rollout.thinking import ThinkingReader

HARMONY = "openai"  # vLLM's name for gpt-oss's form
TAGS = "qwen3_coder"
BARE_JSON = "llama3_json"
# Each of vLLM's parsers, after the text by which its form is known. A later form's text may be in an earlier one.
FORMS = (
    ((harmony.MARKER, "<|message|>"), HARMONY),
    (("<minimax:tool_call>",), "minimax_m2"),
    (("<|tool_calls_section_begin|>",), "kimi_k2"),
    (("｜DSML｜", "function_calls"), "deepseek_v32"),
    (("<｜tool▁sep｜>", "```json"), "deepseek_v3"),
    (("<｜tool▁sep｜>",), "deepseek_v31"),
    (("<arg_key>",), "glm47"),
    (("<function=",), TAGS),
    (("[TOOL_CALLS]",), "mistral"),
    (("<tool_call>",), "hermes"),
    (("<TOOLCALL>",), BARE_JSON),
    (('"name"', '"parameters"'), BARE_JSON),
    (('"name"', '"arguments"'), BARE_JSON),
)
FUNCTION_BODY = re.compile(r"<function=[^<>]+>\s*(\{)?")


class _Call(NamedTuple):
    name: str
    arguments: str  # JSON
    id: str | None = None


def parsers_for(text: str) -> list[str]:
    """Of the forms that a chat template or a reply may have, the likeliest first."""
    return list(dict.fromkeys(name for markers, name in FORMS if all(marker in text for marker in markers)))


class ReplyReader:
    def __init__(self, chat: Chat, generation: Generation) -> None:
        from nemo_rl_mg.compat import vllm_frontend  # here, since a run of single turns can do without its seconds

        self._vllm = vllm_frontend
        self._tokenizer = vllm_frontend.tokenizer_for_parsers(chat.tokenizer)
        self._empty_request = vllm_frontend.ChatCompletionRequest.model_construct(messages=[], tool_choice="auto")
        self._chat = chat
        self._named_parser = generation.tool_parser
        self._reasoning_parser = generation.reasoning_parser
        self.parser = generation.tool_parser or next(iter(parsers_for(chat.template.source)), None)
        self._thinking = ThinkingReader(chat)
        if generation.tool_parser and self.parser != HARMONY:
            self._check_parser("tool_parser", self._vllm.ToolParserManager, generation.tool_parser)
        elif self.parser and self.parser != HARMONY:
            self._vllm.ToolParserManager.get_tool_parser(self.parser)  # which imports it now, and not in an episode
        if generation.reasoning_parser and self.parser != HARMONY:
            self._check_parser("reasoning_parser", self._vllm.ReasoningParserManager, generation.reasoning_parser)

    def read(
        self,
        text: str,
        ids: np.ndarray,
        prompt: np.ndarray,
        tools: Tools | None,
        *,
        reads_calls: bool,
        any_form: bool = False,
    ) -> Message:
        """`text` is that of `ids`, with its markup. With `any_form`, a call need not be in the template's own form.

        A call that can't be read is no call, and nor is one inside a think block.
        """
        if self.parser == HARMONY:
            thinking, content, found = harmony.read_harmony(text)
            calls = [_Call(*call) for call in found if reads_calls and _is_object(call[1])]
        else:
            thinking, content = self._split_thinking(text, prompt)
            content, calls = self._read_calls(content, tools, any_form) if reads_calls else (content, [])

        thinking = self._thinking.without_special_tokens(thinking, ids)
        content = self._thinking.without_special_tokens(content, ids)
        message: Message = {"role": "assistant", "content": content}
        if thinking:
            message["reasoning_content"] = thinking
        if calls:
            message["tool_calls"] = _with_ids(calls, text, prompt)
        return message

    def _split_thinking(self, text: str, prompt: np.ndarray) -> tuple[str, str]:
        if self._reasoning_parser:
            parser_class = self._vllm.ReasoningParserManager.get_reasoning_parser(self._reasoning_parser)
            parser = parser_class(self._tokenizer, chat_template_kwargs=self._chat.template.variables)
            thinking, content = parser.extract_reasoning(text, self._request(None))
            return thinking or "", content or ""
        return self._thinking.split(text, prompt)

    def _read_calls(self, text: str, tools: Tools | None, any_form: bool) -> tuple[str, list[_Call]]:
        """With the text that is left."""
        if self._named_parser:
            names = [self._named_parser]
        else:
            names = [name for name in parsers_for(text) if name != HARMONY]
            if self.parser == "glm47" and "<tool_call>" in text:  # a call without arguments has no other marker
                names.insert(0, self.parser)
            if self.parser and not any_form:
                names = [self.parser] if self.parser in names else []
        for name in names:
            content, calls = self._parse(name, text, tools)
            if calls:
                return content.strip(), calls
        return text, []

    def _parse(self, name: str, text: str, tools: Tools | None) -> tuple[str, list[_Call]]:
        parser_class = self._vllm.ToolParserManager.get_tool_parser(name)
        try:
            request = self._request(tools)
            found = parser_class(self._tokenizer, request.tools).extract_tool_calls(text, request)
        except Exception:  # they raise all kinds on text that they don't expect
            return text, []
        calls = [_Call(call.function.name, call.function.arguments, call.id) for call in found.tool_calls]
        if name == TAGS:
            calls = _with_json_bodies(calls, text)
        return found.content or "", [call for call in calls if _is_object(call.arguments)]

    def _request(self, tools: Tools | None) -> Any:
        """A parser gives arguments that are written as tags the types of these tools' schemas."""
        schemas = [self._vllm.ChatCompletionToolsParam(function=function_of(tool)) for tool in tools or []]
        return self._empty_request.model_copy(update={"tools": schemas or None})  # far quicker than a new one

    def _check_parser(self, key: str, manager: Any, name: str) -> None:
        known = manager.list_registered()
        if name not in known:
            raise InputError(f"generation.{key}: vLLM has none called {name}.{nearest(name, known)}")
        get_class = manager.get_tool_parser if key == "tool_parser" else manager.get_reasoning_parser
        try:
            get_class(name)(self._tokenizer)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"generation.{key}: {name} does not suit this model: {error}") from error


def _with_json_bodies(calls: list[_Call], text: str) -> list[_Call]:
    """Llama writes <function=f>{"x": 1}</function>, in which the parser of tags finds no arguments."""
    bodies = list(FUNCTION_BODY.finditer(text))
    if len(bodies) != len(calls):
        return calls
    mended = []
    for call, body in zip(calls, bodies, strict=True):
        if body[1]:
            try:
                arguments, _ = json.JSONDecoder().raw_decode(text, body.start(1))
            except (ValueError, RecursionError):
                continue
            call = call._replace(arguments=json.dumps(arguments))
        mended.append(call)
    return mended


def _with_ids(calls: list[_Call], text: str, prompt: np.ndarray) -> list[dict[str, Any]]:
    """An id that the model wrote itself stays. Others are not random, since a template may put them in a prompt."""
    result = []
    for index, call in enumerate(calls):
        if call.id and call.id in text:
            call_id = call.id
        else:
            digest = xxhash.xxh3_64_hexdigest(prompt.tobytes() + text.encode(), seed=index)
            call_id = digest[:9]  # Mistral's templates take only nine letters and digits
        result.append(tool_call(call.name, call.arguments, call_id))
    return result


def _is_object(arguments: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(arguments or "{}"), dict)
    return False
