"""Replies are read in the form that the model's template teaches."""

import numpy as np
import pytest

from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout.replies import ReplyReader
from tests.support.chats import POUR, PUBLISHED, calling, published_chat, user

JSON = '{"cups": 3, "hot": false}'
POURING = [{"name": "pour", "arguments": {"cups": 3, "hot": False}}]


def read(chat, text, prompt="", any_form=False, **generation):
    ids, prompt = (np.array(chat.tokenizer.encode(one, add_special_tokens=False)) for one in (text, prompt))
    reader = ReplyReader(chat, Generation(**generation))
    return reader.read(chat.decode(ids, markup=True), ids, prompt, [POUR], reads_calls=True, any_form=any_form)


def calls_of(message):
    return [call["function"] for call in message.get("tool_calls", [])]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return published_chat(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_call_that_a_published_template_writes_is_read_back_with_its_types(tmp_path, name):
    chat = published_chat(tmp_path, name)
    thinks = name not in ("qwen2_5", "qwen3_coder", "llama3_1")
    reply = calling(cups=3, hot=False) | ({"reasoning_content": "Three."} if thinks else {})
    prompt = chat.tokenizer.decode(chat.encode([user("Tea?")], [POUR]).tolist())
    (written,) = chat.encode_turns([user("Tea?")], [reply], [POUR])
    message = read(chat, chat.tokenizer.decode(written.tolist()), prompt)
    assert calls_of(message) == POURING
    assert (message["content"], message.get("reasoning_content")) == ("", reply.get("reasoning_content"))


@pytest.mark.parametrize(
    "text",
    [
        f'<TOOLCALL>[{{"name": "pour", "arguments": {JSON}}}]</TOOLCALL>',
        f'<|python_tag|>{{"name": "pour", "parameters": {JSON}}}',
        f'{{"name": "pour", "arguments": {JSON}}}',
        "<function=pour><parameter=cups>3</parameter><parameter=hot>false</parameter></function>",
        f"<function=pour>{JSON}</function>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>pour<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        '<minimax:tool_call>\n<invoke name="pour">\n<parameter name="cups">3</parameter>\n'
        '<parameter name="hot">false</parameter>\n</invoke>\n</minimax:tool_call>',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.pour:0<|tool_call_argument_begin|>"
        f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    ],
)
def test_an_environment_takes_any_form_an_agent_only_the_models_own_and_neither_while_thinking(qwen, text):
    assert calls_of(read(qwen, text, any_form=True)) == POURING
    assert calls_of(read(qwen, text)) == []
    assert calls_of(read(qwen, f"<think>{text}</think>", any_form=True)) == []
    assert calls_of(read(qwen, text, prompt="<think>\n", any_form=True)) == []


@pytest.mark.parametrize("body", ['{"name": "pour", "arguments": {', '{"name": "pour", "arguments": [1]}', "[" * 5000])
def test_a_call_that_cannot_be_read_stays_text(qwen, body):
    text = f"<tool_call>{body}</tool_call>"
    assert read(qwen, text) == {"role": "assistant", "content": text}


def test_a_recipe_can_name_the_parsers(qwen):
    message = read(qwen, "Hm.</think>[pour(cups=3, hot=False)]", tool_parser="pythonic", reasoning_parser="deepseek_r1")
    assert (calls_of(message), message["reasoning_content"]) == (POURING, "Hm.")
    with pytest.raises(InputError, match=r"generation.tool_parser: vLLM has none called hermez. Did you mean hermes\?"):
        read(qwen, "", tool_parser="hermez")
