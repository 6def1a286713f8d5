"""Anthropic's /v1/messages."""

import json
import secrets

from nemo_rl_mg.compat.vllm_frontend import AnthropicMessagesRequest
from nemo_rl_mg.data.messages import Message, Messages, read_messages, text_of
from nemo_rl_mg.data.tools import read_tools
from nemo_rl_mg.rollout.endpoint import options
from nemo_rl_mg.rollout.endpoint.errors import ApiError, unsupported
from nemo_rl_mg.rollout.endpoint.events import Events
from nemo_rl_mg.rollout.endpoint.options import Json
from nemo_rl_mg.rollout.endpoint.session import Answer, Question, Session

TYPED = ("stream", "max_tokens", "tool_choice", "output_config", "chat_template_kwargs")
OTHERS = ("messages", "system", "tools", "stop_sequences", "thinking")
# Claude Code puts it in the system prompt, and changes it with each request, which would make each a branch.
BILLING_HEADER = "x-anthropic-billing-header"
SIGNATURE = "unsigned"  # clients require one on a block of thinking, and only send it back


async def serve(body: Json, session: Session, model: str) -> Json | Events:
    question = _question(body)
    answer = await session.answer(question)
    message = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": _blocks(answer.reply),
        "stop_reason": _stop_reason(answer),
        "stop_sequence": answer.stop,
        "usage": {"input_tokens": len(answer.prompt), "output_tokens": len(answer.completion.ids)},
    }
    return _events(message) if body.get("stream") else message


async def count_tokens(body: Json, session: Session, model: str) -> Json:
    return {"input_tokens": session.count_tokens(_question(body | {"max_tokens": 1}))}


def _question(body: Json) -> Question:
    request = options.read_options(body, AnthropicMessagesRequest, TYPED, OTHERS, model="policy", messages=[])
    output = request.output_config
    if output and output.format:
        raise unsupported("output_config.format", output.format.type)
    thinking = options.read_object(body, "thinking")
    choice = request.tool_choice
    return Question(
        messages=_read_conversation(body),
        tools=read_tools([_read_tool(tool) for tool in options.read_list(body, "tools")]),
        variables=options.read_variables(
            request.chat_template_kwargs,
            enable_thinking=thinking.get("type") != "disabled" if thinking else None,
            reasoning_effort=output.effort if output else None,
        ),
        max_tokens=request.max_tokens,
        stop=options.read_stop(body, "stop_sequences"),
        most_tool_calls=options.most_tool_calls(choice.type, not choice.disable_parallel_tool_use) if choice else None,
    )


def _read_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):  # the others' schemas are built into Claude
        raise unsupported("tools.type", tool["type"])
    return options.function_tool(tool | {"parameters": tool.get("input_schema")})


def _read_conversation(body: Json) -> Messages:
    system = [block for block in _as_blocks(body, "system") if not str(block.get("text")).startswith(BILLING_HEADER)]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in options.read_list(body, "messages", is_required=True):
        blocks = _as_blocks(message, "content")
        if message.get("role") == "assistant":
            messages.append(_as_reply(blocks))
        else:
            messages += _as_results_and_text(message.get("role"), blocks)
    if messages[-1]["role"] == "assistant":
        raise ApiError("The last message must be the user's: a reply can't be begun for a policy in training.")
    return read_messages(messages)


def _as_blocks(holder: Json, name: str) -> list[Json]:
    content = holder.get(name)
    if content and isinstance(content, str):
        return [{"type": "text", "text": content}]
    return options.read_list(holder, name)


def _as_reply(blocks: list[Json]) -> Json:
    thinking = []
    calls = []
    parts = []
    for block in blocks:
        if block.get("type") == "thinking":
            thinking.append(text_of(block.get("thinking")))
        elif block.get("type") == "tool_use":
            calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
        elif block.get("type") != "redacted_thinking":
            parts.append(block)
    return {"role": "assistant", "content": parts, "reasoning_content": "\n".join(thinking), "tool_calls": calls}


def _as_results_and_text(role: object, blocks: list[Json]) -> list[Json]:
    """Each tool's result is a block of the user's message here, and a message of its own for a chat template."""
    results = [block for block in blocks if block.get("type") == "tool_result"]
    parts = [block for block in blocks if block.get("type") != "tool_result"]
    messages = [{"role": "tool", "content": r.get("content"), "tool_call_id": r.get("tool_use_id")} for r in results]
    if parts or not results:
        messages.append({"role": role, "content": parts})
    return messages


def _blocks(reply: Message) -> list[Json]:
    blocks = []
    if "reasoning_content" in reply:
        blocks.append({"type": "thinking", "thinking": reply["reasoning_content"], "signature": SIGNATURE})
    if reply["content"] or "tool_calls" not in reply:
        blocks.append({"type": "text", "text": reply["content"]})
    for call in reply.get("tool_calls", []):
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    return blocks


def _stop_reason(answer: Answer) -> str:
    if "tool_calls" in answer.reply:
        return "tool_use"
    if answer.stop:
        return "stop_sequence"
    return "end_turn" if answer.completion.finished else "max_tokens"


def _events(message: Json) -> Events:
    events = Events()
    usage = message["usage"]
    begun: Json = message | {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage | {"output_tokens": 0},
    }
    events.add({"type": "message_start", "message": begun})
    for index, block in enumerate(message["content"]):
        empty_block, deltas = _as_deltas(block)
        events.add({"type": "content_block_start", "index": index, "content_block": empty_block})
        for delta in deltas:
            events.add({"type": "content_block_delta", "index": index, "delta": delta})
        events.add({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
    events.add({"type": "message_delta", "delta": ending, "usage": usage})
    events.add({"type": "message_stop"})
    return events


def _as_deltas(block: Json) -> tuple[Json, list[Json]]:
    """The block as it begins, and what fills it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
    return block | {"thinking": "", "signature": ""}, [thinking, {"type": "signature_delta", "signature": SIGNATURE}]
