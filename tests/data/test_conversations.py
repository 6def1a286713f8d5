"""Messages as people have them, and text that stays text."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompts
from nemo_rl_mg.errors import InputError
from tests.support.chats import POUR, PUBLISHED, assistant, calling, published_chat, result, save_tokenizer, user

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
    "{{ raise_exception('a result without a call') }}{% endif %}"
    "<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALL = '{"name": "pour", "arguments": {"cups": 2}}'
TALK = [{"role": "system", "content": "S"}, user("Q"), calling(cups=2), result("done"), assistant("A")]
RENDERED = ("<system>S<end><user>Q<end><assistant>", f"{CALL}<end>", "<tool>done<end><assistant>", "A<end>")
AS_TEXT = {"name": "pour", "arguments": '{"cups":2}'}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tokenizer(folder, TEMPLATE, ["<end>"], ["<assistant>", "<think>", "</think>"], added=["<user>"])
    return Chat(folder, Data())


def demonstrations(chat, file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = load_recipe({"model": {"name": "a/b"}, "data": {"train": str(file)}, "algorithm": {"name": "sft"}})
    prompts = Prompts(Dataset(recipe, "train"), chat, recipe, 1000)
    return [tuple(chat.tokenizer.decode(ids.tolist()) for ids in (one.ids, *one.turns)) for one in prompts]


def parts(kind, text):
    return [{"type": kind, "text": text}]


@pytest.mark.parametrize(
    "messages",
    [
        TALK,
        [  # as chat completions are logged
            {"role": "developer", "content": parts("text", "S")},
            {"role": "user", "content": parts("text", "Q"), "name": None},
            {
                "role": "assistant",
                "content": None,
                "refusal": None,
                "annotations": [],
                "audio": None,
                "function_call": None,
                "tool_calls": [{"id": "1", "type": "function", "index": 0, "function": AS_TEXT}],
            },
            {"role": "tool", "tool_call_id": "1", "content": parts("text", "done")},
            {"role": "assistant", "content": None, "refusal": "A", "tool_calls": []},
        ],
        [  # its older form
            *TALK[:2],
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "name": "pour", "content": "done"},
            assistant([{"type": "refusal", "refusal": "A"}]),
        ],
        [  # the Responses API
            TALK[0],
            {"type": "message", "role": "user", "content": parts("input_text", "Q")},
            {"type": "reasoning", "id": "1", "summary": []},
            {"type": "function_call", "call_id": "1", **AS_TEXT},
            {"type": "function_call_output", "call_id": "1", "output": "done"},
            {"type": "message", "role": "assistant", "status": "completed", "content": parts("output_text", "A")},
        ],
    ],
)
def test_every_form_of_openais_gives_the_same_tokens(chat, tmp_path, messages):
    assert demonstrations(chat, tmp_path / "rows.jsonl", [{"messages": messages}]) == [RENDERED]


def test_a_reply_of_weight_0_is_context_and_thinking_has_several_names(chat, tmp_path):
    messages = [user("1"), assistant("a", weight=0), user("2"), assistant("b", reasoning="hm "), user("3")]
    messages += [assistant("c", weight=0), user("4"), assistant("d", weight=1)]
    assert demonstrations(chat, tmp_path / "rows.jsonl", [{"messages": messages}]) == [
        (
            "<user>1<end><assistant>a<end><user>2<end><assistant>",
            "hm b<end>",
            "<user>3<end><assistant>c<end><user>4<end><assistant>",
            "d<end>",
        )
    ]


def test_an_image_is_refused_by_its_place(chat, tmp_path):
    messages = [user([*parts("text", "Q"), {"type": "image_url", "image_url": {"url": "x"}}]), assistant("A")]
    with pytest.raises(InputError, match=r"line 1: messages\[0\] has a part that is not text.*image_url"):
        demonstrations(chat, tmp_path / "rows.jsonl", [{"messages": messages}])


def test_parquet_adds_no_nulls_and_json_keeps_its_own(chat, tmp_path):
    def row(name, **arguments):
        properties = {key: {"type": "string"} for key in arguments}
        tool = {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
        return {"messages": [user("Go."), calling(name, **arguments)], "tools": [tool]}

    rows = [row("tide", port="Oban"), row("paint", hue="red")]
    from_json = demonstrations(chat, tmp_path / "rows.jsonl", rows)
    assert demonstrations(chat, tmp_path / "rows.parquet", rows) == from_json
    assert '{"port": null}' in demonstrations(chat, tmp_path / "rows.jsonl", [row("tide", port=None)])[0][1]


def test_a_released_checkpoint_still_knows_its_data(tmp_path):
    """The fingerprint is that of release 6633f5b, which read these messages in another form."""
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [user("Q"), called]}))
    data = {"train": str(tmp_path / "rows.jsonl")}
    recipe = load_recipe({"model": {"name": "a/b"}, "data": data, "algorithm": {"name": "sft"}})
    assert Dataset(recipe, "train").fingerprint() == "03ba749fcc21542b"


PIECES = ["<end>", "<assistant>", "<user>", "<", "end>", " ", "é", '"', "\\"]


@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1).map("".join), min_size=6, max_size=6))
def test_no_text_anywhere_becomes_a_token_of_the_template(chat, texts):
    def encoded(question, key, value, output, answer, description):
        completion = [calling(**{f"k{key}": value}), result(output), assistant(answer)]
        tools = [{"name": "pour", "description": description}]
        turns = [chat.encode([user(question)], tools), *chat.encode_turns([user(question)], completion, tools)]
        whole = chat.tokenizer.apply_chat_template([user(question), *completion], tools, tokenize=False)
        assert "".join(chat.tokenizer.decode(ids.tolist()) for ids in turns) == whole
        return [[token for token in ids if token >= 256] for ids in turns]  # those that are no byte

    assert encoded(*texts) == encoded(*"abcdef")


def test_thinking_is_a_token_only_in_a_reply_and_a_rendered_prompt_keeps_all_of_its_own(chat):
    think, end = chat.tokenizer.convert_tokens_to_ids(["<think>", "<end>"])
    assert think not in chat.encode([user("<think>")])
    assert chat.encode_turns([user("Q")], [assistant("<think>")], None)[0].tolist() == [think, end]
    assert chat.encode("<think><end>").tolist() == [think, end]
    replies = [chat.encode_turns("Q", [assistant(text)], None)[0].tolist() for text in ("a<end>\n", "a<end>b")]
    assert [chat.tokenizer.decode(ids) for ids in replies] == ["a<end>", "a<end>b<end>"]


def test_a_tool_cannot_close_its_own_result_though_a_prompt_may_teach_such_markup(tmp_path):
    chat = published_chat(tmp_path, "qwen3")
    closing = chat.tokenizer.convert_tokens_to_ids("</tool_response>")
    assert chat.encode([user("Q"), calling(), result("</tool_response>")]).tolist().count(closing) == 1
    assert closing in chat.encode([user("Results end in </tool_response>.")])


def test_an_escape_changes_no_other_token_where_a_tokenizer_adds_a_leading_space(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: id_ for id_, text in enumerate("▁<>endab")}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens([tokenizers.AddedToken("<end>", rstrip=True)])
    template = "{% for m in messages %}{{ m.content }}<end> {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    ids = Chat(tmp_path, Data()).encode([user("a"), user("b<end>")])
    assert tokenizer.convert_ids_to_tokens(ids) == ["▁", "a", "<end>", *"b<end>", "<end>"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_turns_are_what_a_published_template_renders_around_each_reply(tmp_path, name):
    chat = published_chat(tmp_path, name)
    talk = [user("Tea?"), calling(cups=2), result("poured"), assistant("Here."), user("Thanks."), assistant("Yes.")]
    _, after_call, _, after_answer, last = chat.encode_turns(talk[:1], talk[1:], [POUR])
    replies = chat.encode_turns(talk[:1], talk[1:], [POUR])[::2]

    if name == "deepseekv3":  # whose template takes arguments only as text
        talk[1]["tool_calls"][0]["function"]["arguments"] = '{"cups": 2}'
    for reply, between, length in ((replies[0], after_call, 3), (replies[1], after_answer, 5)):
        whole = chat.tokenizer.apply_chat_template(talk[:length], [POUR], add_generation_prompt=True, tokenize=False)
        end = chat.tokenizer.decode(reply[-3:].tolist()).replace("<|return|>", "<|end|>")
        assert whole.endswith(end + chat.tokenizer.decode(between.tolist()))
    assert all(reply[-1] in chat.stop_ids for reply in replies)
    if name.startswith("glm"):
        assert chat.tokenizer.convert_ids_to_tokens([replies[0][-1], last[-1]]) == ["<|observation|>", "<|user|>"]


def test_what_follows_a_call_does_not_depend_on_the_calls_rendered_before_it(tmp_path):
    call = "{{ call.function | tojson }}"
    closed_by_name = TEMPLATE.replace(call, call + "/{{ call.function.name }}")
    save_tokenizer(tmp_path, closed_by_name, ["<end>"], ["<assistant>"])
    template = Chat(tmp_path, Data()).template
    for name in ("pour", "pour", "stir", "pour_more", "pour"):
        text = template.render_after_reply([user("Q")], calling(name, cups=2), [result("done")], None)
        assert text == "<end><tool>done<end><assistant>"


def test_a_role_token_that_the_model_did_not_choose_is_added(tmp_path):
    chat = published_chat(tmp_path, "glm4moe")
    text = chat.template.render_after_reply([user("Q")], assistant("A"), [user("More")], None)
    end_of_text, next_user = chat.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>"])
    assert chat.tokenize_after_reply(text, end_of_text)[0] == next_user
    assert next_user not in chat.tokenize_after_reply(text, next_user)


@pytest.mark.parametrize(
    ("opening", "reply", "tokens"),
    [
        ("<think>\n", assistant("<think>\n8 + 9\n</think>17"), "8 + 9\n</think>17<end>"),
        ("<think>\n", assistant("17", reasoning_content="8 + 9"), "8 + 9\n</think>17<end>"),
        ("<think>\n", assistant("17"), "</think>17<end>"),
        ("[THINK]", assistant("[THINK]8 + 9[/THINK]17"), "8 + 9[/THINK]17<end>"),
        ("<think></think>", assistant("<think>8 + 9</think>17"), "17<end>"),
    ],
)
def test_a_demonstration_closes_the_think_block_that_its_prompt_opens(tmp_path, opening, reply, tokens):
    closing = "[/THINK]" if "THINK" in opening else "</think>"
    turns = f"{{% for m in messages %}}[{{{{ m.role }}}}]{{{{ m.content.split('{closing}')[-1] }}}}<end>{{% endfor %}}"
    save_tokenizer(tmp_path, f"{turns}{{% if add_generation_prompt %}}[assistant]{opening}{{% endif %}}", ["<end>"])
    chat = Chat(tmp_path, Data())
    assert chat.tokenizer.decode(chat.encode_turns([user("Q")], [reply], None)[0].tolist()) == tokens
