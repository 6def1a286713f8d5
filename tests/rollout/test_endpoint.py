"""The official clients against the endpoint. They check each reply against their own types."""

import asyncio
import json
import logging
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from nemo_rl_mg.config import Sampling
from nemo_rl_mg.config.schema import Agent, Endpoint, Generation
from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.rollout.endpoint.server import EndpointServer
from nemo_rl_mg.rollout.endpoint.session import Session
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.sampler import Sampler
from tests.support.chats import POUR, assistant, published_chat, user
from tests.support.runs import wait_until
from tests.support.scripted import ScriptedEngines, trained_calls

CALL = '<think>\nTwo.\n</think>\n\nPouring.\n<tool_call>\n{"name":"pour","arguments":{"cups":2}}\n</tool_call>'
ANSWER = "<think>\nDone.\n</think>\n\nHere it is."
CONTEXT = 2000
FLAT_POUR = {"type": "function", "strict": True, **POUR["function"]}
CLAUDES_POUR = {"name": "pour", "description": "Pour tea.", "input_schema": POUR["function"]["parameters"]}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return published_chat(tmp_path_factory.mktemp("qwen"), "qwen3")


def pour_then_answer(context, request):
    return ANSWER if "poured" in context else CALL


@contextmanager
def episode(chat, script=pour_then_answer, max_calls=20):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    engines = ScriptedEngines(chat, script)
    task = Task(Agent(name="a", max_calls=max_calls), None, [], max_new_tokens=200)

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def cancel_the_rest():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    with EndpointServer(Endpoint(max_request_mib=1)) as server, Sampler(engines, 0).group(Sampling(), 0, 1) as sampler:
        session = Session(task, CONTEXT, chat, ReplyReader(chat, Generation()), sampler, 0)
        serving = server.serving(session)
        key = wait(serving.__aenter__())
        options = {"base_url": f"{server.url}/v1", "api_key": key, "_strict_response_validation": True}
        try:
            yield SimpleNamespace(
                openai=openai.OpenAI(**options),
                anthropic=anthropic.Anthropic(**options),
                post=lambda path, **more: httpx.post(server.url + path, headers={"x-api-key": key}, **more),
                engines=engines,
                session=session,
                end=lambda: wait(serving.__aexit__(None, None, None)),
            )
        finally:
            wait(cancel_the_rest())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def by_chat(clients, stream):
    messages = [user("Tea?")]

    def ask():
        request = {"model": "m", "messages": messages, "tools": [POUR]}
        if not stream:
            return clients.openai.chat.completions.create(**request).choices[0]
        with clients.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion().choices[0]

    first = ask()
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    messages += [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "poured"}]
    return first.message.reasoning, first.message.content, json.loads(call.function.arguments), ask().message.content


def by_responses(clients, stream, stored=False):
    def ask(**request):
        if not stream:
            return clients.openai.responses.create(model="m", tools=[FLAT_POUR], **request)
        with clients.openai.responses.stream(model="m", tools=[FLAT_POUR], **request) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            return events.get_final_response()

    first = ask(input="Tea?")
    thinking, _, call = first.output
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "poured"}
    if stored:
        second = ask(previous_response_id=first.id, input=[output])
    else:
        second = ask(input=[user("Tea?"), *(item.model_dump(warnings=False) for item in first.output), output])
    return thinking.content[0].text, first.output_text, json.loads(call.arguments), second.output_text


def by_stored_responses(clients, stream):
    return by_responses(clients, stream, stored=True)


def by_messages(clients, stream):
    messages = [user([{"type": "text", "text": "Tea?", "cache_control": {"type": "ephemeral"}}])]

    def ask():
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {len(messages)}"}]
        request = {"model": "m", "max_tokens": 1000, "messages": messages, "tools": [CLAUDES_POUR], "system": system}
        if not stream:
            return clients.anthropic.messages.create(**request)
        with clients.anthropic.messages.stream(**request) as events:
            return events.get_final_message()

    first = ask()
    thinking, text, call = first.content
    assert first.stop_reason == "tool_use"
    messages += [assistant(first.content), user([{"type": "tool_result", "tool_use_id": call.id, "content": "poured"}])]
    return thinking.thinking, text.text, call.input, ask().content[-1].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [by_chat, by_responses, by_stored_responses, by_messages])
def test_each_api_gives_thinking_text_and_a_call_and_goes_on_from_the_sampled_tokens(chat, agent, stream):
    with episode(chat) as clients:
        assert agent(clients, stream) == ("Two.", "Pouring.", {"cups": 2}, "Here it is.")
    (branch,) = clients.session.transcript.branches()
    prompt = chat.tokenizer.apply_chat_template([user("Tea?")], [POUR], add_generation_prompt=True, tokenize=False)
    between = "\n<|im_start|>user\n<tool_response>\npoured\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    # The template would have written the call with spaces.
    assert chat.tokenizer.decode(branch.tokens) == f"{prompt}{CALL}<|im_end|>{between}{ANSWER}<|im_end|>"


def test_each_change_of_history_is_a_branch_and_each_reply_is_trained_once(chat):
    with episode(chat, lambda context, request: f"<think>t{request.id}</think> r{request.id} ") as clients:

        def ask(*messages, **options):
            reply = clients.openai.chat.completions.create(
                model="m", messages=messages, extra_body={"return_token_ids": True}, **options
            )
            seen.append((reply.prompt_token_ids, reply.choices[0].token_ids))

        seen = []
        ask(user("Q"))
        ask(user("Q"), assistant("r0"), user("a"))  # stripped, and without its thinking: it continues
        ask(user("Q"), assistant("r0"), user("b"))  # a second way on from the first call
        ask(user("Q"), assistant("r0"), user("a"), assistant("r1", reasoning="t1"), user("c"))
        ask(user("Q"), assistant("r0"), user("a"), assistant("edited"), user("c"))
        ask(user("Q"), assistant("r0", reasoning="edited"), user("a"))
        ask(user("Q"), assistant("r0"), user("a"), tools=[POUR])
        ask(user("Summary"))
        ask(user("Q"), assistant("r0"), user("b"), assistant("r2"))  # with nothing new
    branches = clients.session.transcript.branches()
    assert [[one.id for one in branch.completions] for branch in branches] == [[0, 1, 3], [2, 8], [4], [5], [6], [7]]
    assert sorted(trained_calls([SimpleNamespace(branches=branches)])) == sorted(seen)
    first = seen[0][0] + seen[0][1]
    assert [number for number, (prompt, _) in enumerate(seen) if prompt[: len(first)] == first] == [1, 2, 3, 4, 8]


def test_a_stop_string_ends_the_text_and_the_history_may_have_it_or_not(chat):
    with episode(chat, lambda *_: "Act: look\nSeen: nothing") as clients:
        choice = clients.openai.chat.completions.create(model="m", messages=[user("Q")], stop="\nSeen:").choices[0]
        assert (choice.message.content, choice.finish_reason) == ("Act: look", "stop")
        messages = [user("Q"), assistant("Act: look\nSeen:"), user("a door")]
        reply = clients.anthropic.messages.create(model="m", max_tokens=99, messages=messages, stop_sequences=["ok"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Act: lo", "stop_sequence", "ok")
    (branch,) = clients.session.transcript.branches()
    assert "Act: look\nSeen:<|im_end|>\n<|im_start|>user\na door" in chat.tokenizer.decode(branch.tokens)


def test_a_reply_is_cut_at_the_lowest_limit_and_then_has_no_call(chat):
    with episode(chat, lambda *_: CALL + "." * 500) as clients:
        choice = clients.openai.chat.completions.create(model="m", messages=[user("Q")], tools=[POUR]).choices[0]
        assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
        response = clients.openai.responses.create(model="m", input="Q", max_output_tokens=3)
        assert (response.status, response.usage.output_tokens) == ("incomplete", 3)
        request = {"model": "m", "messages": [user("Q" * (CONTEXT - 50))]}
        counted = clients.anthropic.messages.count_tokens(**request).input_tokens
        reply = clients.anthropic.messages.create(**request, max_tokens=1000)
        assert (reply.stop_reason, counted + reply.usage.output_tokens) == ("max_tokens", CONTEXT)


def test_the_recipes_sampling_holds_and_the_log_says_so_once(chat, caplog):
    requests = []
    with episode(chat, lambda _, request: requests.append(request) or "A") as clients, caplog.at_level(logging.INFO):
        for _ in range(2):
            clients.openai.chat.completions.create(model="m", messages=[user("Q")], temperature=0, seed=1)
    assert [request.sampling.temperature for request in requests] == [1, 1]
    assert requests[0].seed != requests[1].seed
    assert caplog.text.count("The recipe's sampling settings hold") == 1


def test_each_client_understands_a_full_context_a_large_request_a_dead_key_and_the_limit_on_calls(chat):
    with episode(chat, max_calls=1) as clients:

        def errors(text):
            with pytest.raises(openai.APIStatusError) as ours:
                clients.openai.chat.completions.create(model="m", messages=[user(text)])
            with pytest.raises(anthropic.APIStatusError) as theirs:
                clients.anthropic.messages.create(model="m", max_tokens=9, messages=[user(text)])
            assert ours.value.status_code == theirs.value.status_code
            return ours.value.status_code, ours.value.code, theirs.value.body["error"]["type"], theirs.value.message

        *kind, message = errors("Q" * 900_000)
        assert kind == [400, "context_length_exceeded", "invalid_request_error"]
        assert "prompt is too long" in message
        assert errors("Q" * 2**20)[:3] == (413, "request_too_large", "request_too_large")
        assert clients.post("/v1/responses", content=iter([b" " * 2**20] * 2)).status_code == 413
        clients.openai.responses.create(model="m", input="Q")
        assert errors("Q")[:2] == (400, "max_calls_exceeded")
        clients.end()
        assert errors("Q")[:3] == (401, "invalid_api_key", "authentication_error")
    assert len(clients.engines.calls) == 1


IMAGE = [user([{"type": "image_url", "image_url": {"url": "x"}}])]
REFUSED = [
    ("chat/completions", {"n": 2}, "n can't be 2"),
    ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
    ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format"),
    ("chat/completions", {"logit_bias": {"1": 5}}, "logit_bias"),
    ("chat/completions", {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
    ("chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    ("chat/completions", {"messages": IMAGE}, "messages[0] has a part that is not text"),
    ("chat/completions", {"messages": [user("\ud800")]}, "surrogate"),
    ("chat/completions", {"messages": "Q"}, "messages must be a list"),
    ("chat/completions", {"max_tokens": 0}, "max_tokens"),
    ("chat/completions", {"max_tokens": "many"}, "max_tokens"),
    ("chat/completions", {"stop": [""]}, "stop must be"),
    ("chat/completions", {"tools": [{"type": "function"}]}, "needs a name"),
    ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ("responses", {"background": True}, "background"),
    ("responses", {"previous_response_id": "resp_1"}, "stored no response"),
    ("messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
    ("messages", {"messages": [user("Q"), assistant("It is")]}, "can't be begun"),
    ("messages", {"max_tokens": None}, "max_tokens"),
]


def test_what_cannot_be_honoured_is_refused_by_name_and_samples_nothing(chat):
    with episode(chat) as clients:
        for path, changes, words in REFUSED:
            body = {"input": "Q"} if path == "responses" else {"messages": [user("Q")], "max_tokens": 9}
            response = clients.post(f"/v1/{path}", content=json.dumps(body | changes))
            assert response.status_code == 400, changes
            assert words in response.json()["error"]["message"]
        for content in ("{", "[]", "[" * 100_000):
            assert clients.post("/v1/messages", content=content).status_code == 400
        assert clients.post("/v1/embeddings", json={}).status_code == 404
        assert not clients.engines.calls
        harmless = {"n": 1, "user": "u", "logit_bias": None, "response_format": {"type": "text"}, "logprobs": True}
        reply = clients.openai.chat.completions.create(model="m", messages=[user("Q")], **harmless)
        assert len(reply.choices[0].logprobs.content) == reply.usage.completion_tokens


def test_a_client_that_gives_up_takes_its_request_out_of_the_engine(chat):
    with episode(chat, lambda *_: asyncio.sleep(600)) as clients:
        with pytest.raises(httpx.TimeoutException):
            clients.post("/v1/responses", json={"input": "Q"}, timeout=0.5)
        wait_until(lambda: clients.engines.cancelled, 10)
        time.sleep(0.05)
        assert clients.session.idle_seconds > 0
    assert not clients.session.transcript.calls
