"""OpenAI's /v1/responses."""

import secrets
import time

from nemo_rl_mg.compat.vllm_frontend import ResponsesRequest
from nemo_rl_mg.data.messages import Message, Messages, arguments_as_text, read_messages
from nemo_rl_mg.data.tools import read_tools
from nemo_rl_mg.rollout.endpoint import options
from nemo_rl_mg.rollout.endpoint.errors import ApiError, unsupported
from nemo_rl_mg.rollout.endpoint.events import Events
from nemo_rl_mg.rollout.endpoint.options import Json
from nemo_rl_mg.rollout.endpoint.session import Answer, Question, Session

TYPED = (
    *("stream", "instructions", "max_output_tokens", "parallel_tool_calls", "reasoning"),
    *("previous_response_id", "chat_template_kwargs"),
)
OTHERS = ("input", "tools", "tool_choice", "text", "stop")


async def serve(body: Json, session: Session, model: str) -> Json | Events:
    request = options.read_options(body, ResponsesRequest, TYPED, OTHERS, input="")
    text_format = options.read_object(options.read_object(body, "text"), "format")
    if text_format.get("type", "text") != "text":
        raise unsupported("text.format", text_format["type"])
    if isinstance(body.get("input"), str):
        new_messages = [{"role": "user", "content": body["input"]}]
    else:
        is_required = not request.previous_response_id
        new_messages = read_messages(options.read_list(body, "input", is_required), "input")
    instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
    effort = request.reasoning.effort if request.reasoning else None
    question = Question(
        messages=[*instructions, *_stored_messages(session, request.previous_response_id), *new_messages],
        tools=read_tools([_read_tool(tool) for tool in options.read_list(body, "tools")]),
        variables=options.read_variables(request.chat_template_kwargs, reasoning_effort=effort),
        max_tokens=options.read_max_tokens("max_output_tokens", request.max_output_tokens),
        stop=options.read_stop(body, "stop"),
        most_tool_calls=options.most_tool_calls(body.get("tool_choice"), request.parallel_tool_calls),
    )
    answer = await session.answer(question)

    response = _response(answer, body, model)
    if body.get("store") is not False:
        session.stored_responses[response["id"]] = (request.previous_response_id, [*new_messages, answer.reply])
    return _events(response) if request.stream else response


def _stored_messages(session: Session, response_id: str | None) -> Messages:
    """As in OpenAI's API, instructions don't carry over."""
    messages: Messages = []
    while response_id:
        if response_id not in session.stored_responses:
            message = f"This episode has stored no response with the id {response_id:.100}."
            raise ApiError(message, code="previous_response_not_found", param="previous_response_id")
        response_id, added = session.stored_responses[response_id]
        messages = added + messages
    return messages


def _read_tool(tool: Json) -> Json:
    if tool.get("type") != "function":  # the others are run by OpenAI
        raise unsupported("tools.type", tool.get("type"))
    return options.function_tool(tool)


def _response(answer: Answer, body: Json, model: str) -> Json:
    is_whole = answer.completion.finished
    prompt, sampled = len(answer.prompt), len(answer.completion.ids)
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "completed" if is_whole else "incomplete",
        "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
        "output": _output(answer.reply),
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": prompt,
            "output_tokens": sampled,
            "total_tokens": prompt + sampled,
            # Clients require these, which are not counted.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _output(reply: Message) -> list[Json]:
    items: list[Json] = []
    if "reasoning_content" in reply:
        part = {"type": "reasoning_text", "text": reply["reasoning_content"]}
        items.append(_item("reasoning", "rs") | {"summary": [], "content": [part]})
    if reply["content"] or "tool_calls" not in reply:  # even an empty reply, so that it comes back in the history
        part = {"type": "output_text", "text": reply["content"], "annotations": []}
        items.append(_item("message", "msg") | {"role": "assistant", "content": [part]})
    for call in reply.get("tool_calls", []):
        fields = {"call_id": call["id"], "name": call["function"]["name"], "arguments": arguments_as_text(call)}
        items.append(_item("function_call", "fc") | fields)
    return items


def _item(kind: str, id_prefix: str) -> Json:
    return {"type": kind, "id": f"{id_prefix}_{secrets.token_hex(12)}", "status": "completed"}


def _events(response: Json) -> Events:
    events = Events()

    def add(kind: str, **fields: object) -> None:
        events.add({"type": f"response.{kind}", "sequence_number": len(events), **fields})

    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    add("created", response=begun)
    add("in_progress", response=begun)
    for index, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": index}
        if item["type"] == "function_call":
            add("output_item.added", output_index=index, item=item | {"status": "in_progress", "arguments": ""})
            add("function_call_arguments.delta", **place, delta=item["arguments"])
            add("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            place["content_index"] = 0
            add("output_item.added", output_index=index, item=item | {"status": "in_progress", "content": []})
            add("content_part.added", **place, part=part | {"text": ""})
            add(f"{part['type']}.delta", **place, delta=part["text"], logprobs=[])
            add(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
            add("content_part.done", **place, part=part)
        add("output_item.done", output_index=index, item=item)
    add(response["status"], response=response)
    return events
