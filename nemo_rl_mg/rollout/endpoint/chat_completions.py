"""OpenAI's /v1/chat/completions."""

import secrets
import time

from nemo_rl_mg.compat.vllm_frontend import ChatCompletionRequest
from nemo_rl_mg.data.messages import arguments_as_text, read_messages
from nemo_rl_mg.data.tools import read_tools
from nemo_rl_mg.rollout.endpoint import options
from nemo_rl_mg.rollout.endpoint.errors import unsupported
from nemo_rl_mg.rollout.endpoint.events import Events
from nemo_rl_mg.rollout.endpoint.options import Json
from nemo_rl_mg.rollout.endpoint.session import Answer, Question, Session

TYPED = (
    *("stream", "max_tokens", "max_completion_tokens", "parallel_tool_calls", "reasoning_effort"),
    *("logprobs", "return_token_ids", "chat_template_kwargs"),
)
OTHERS = ("messages", "tools", "tool_choice", "stop")


async def serve(body: Json, session: Session, model: str) -> Json | Events:
    request = options.read_options(body, ChatCompletionRequest, TYPED, OTHERS, messages=[])
    limit_name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
    question = Question(
        messages=read_messages(options.read_list(body, "messages", is_required=True)),
        tools=read_tools([_read_tool(tool) for tool in options.read_list(body, "tools")]),
        variables=options.read_variables(request.chat_template_kwargs, reasoning_effort=request.reasoning_effort),
        max_tokens=options.read_max_tokens(limit_name, vars(request)[limit_name]),
        stop=options.read_stop(body, "stop"),
        most_tool_calls=options.most_tool_calls(body.get("tool_choice"), request.parallel_tool_calls),
    )
    streams_usage = bool(options.read_object(body, "stream_options").get("include_usage"))
    answer = await session.answer(question)

    header: Json = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    choice = {"index": 0, "finish_reason": _finish_reason(answer), "stop_reason": answer.stop}
    choice["logprobs"] = _logprobs(answer, session) if request.logprobs else None
    token_ids = {}
    if request.return_token_ids:
        token_ids["prompt_token_ids"] = answer.prompt.tolist()
        choice["token_ids"] = answer.completion.ids.tolist()
    if not request.stream:
        choice["message"] = _message(answer)
        return header | token_ids | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    header["object"] = "chat.completion.chunk"
    delta = _message(answer)
    for index, call in enumerate(delta.get("tool_calls", [])):
        call["index"] = index
    events = Events(ends_with_done=True)
    events.add(header | token_ids | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    events.add(header | {"choices": [choice | {"delta": {}}]})
    if streams_usage:
        events.add(header | {"choices": [], "usage": _usage(answer)})
    return events


def _read_tool(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        raise unsupported("tools.type", tool["type"])
    return options.function_tool(options.read_object(tool, "function"))


def _message(answer: Answer) -> Json:
    reply = answer.reply
    message = {"role": "assistant", "content": reply["content"]}
    if "reasoning_content" in reply:
        message["reasoning"] = message["reasoning_content"] = reply["reasoning_content"]  # clients know one or other
    if "tool_calls" in reply:
        message["content"] = reply["content"] or None
        message["tool_calls"] = [
            call | {"function": {"name": call["function"]["name"], "arguments": arguments_as_text(call)}}
            for call in reply["tool_calls"]
        ]
    return message


def _finish_reason(answer: Answer) -> str:
    if "tool_calls" in answer.reply:
        return "tool_calls"
    return "stop" if answer.completion.finished else "length"


def _logprobs(answer: Answer, session: Session) -> Json:
    completion = answer.completion
    assert completion.logprobs is not None
    content = []
    for token_id, logprob in zip(completion.ids.tolist(), completion.logprobs.tolist(), strict=True):
        token = session.chat.tokenizer.decode([token_id])
        content.append({"token": token, "logprob": logprob, "bytes": None, "top_logprobs": []})
    return {"content": content}


def _usage(answer: Answer) -> Json:
    prompt, sampled = len(answer.prompt), len(answer.completion.ids)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
