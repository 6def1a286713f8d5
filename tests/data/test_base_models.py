"""A recipe's own chat template, tokenizer and stop strings, and what is said of options that do nothing."""

import json
import shutil

import pytest
import transformers

from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompts
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.tokenizer import load_chat
from tests.support import chats, runs
from tests.support.chats import assistant, user
from tests.support.models import TEMPLATE, save_tokenizer
from tests.support.scripted import scene

PLAIN = (
    "{% for m in messages %}{{ '\\n' if not loop.first }}{{ m.role | title }}: {{ m.content }}{% endfor %}"
    "{{ '\\nAssistant: ' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def base(small_model, tmp_path_factory):
    folder = shutil.copytree(small_model("llama"), tmp_path_factory.mktemp("base") / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


def chat_of(model, *overrides):
    return load_chat(load_recipe({"model": {"name": str(model)}}, overrides))


def rendered(chat, prompt="Q"):
    return chat.decode(chat.encode(chat.format_prompt(prompt)))


def test_messages_without_a_template_get_advice_that_ends_the_matter(base):
    for overrides in ([], ["data.chat_template=false"]):
        with pytest.raises(InputError, match=r"Jinja file in data\.chat_template, or .* model\.tokenizer"):
            rendered(chat_of(base, *overrides), [user("Q")])


def test_a_template_is_text_or_a_file_beside_the_recipe_and_the_run_keeps_its_text(base, tmp_path):
    (tmp_path / "chat.jinja").write_text(PLAIN, encoding="utf-8-sig")
    (tmp_path / "chat.json").write_text(json.dumps({"chat_template": PLAIN}))
    for written in (PLAIN, "chat.jinja", "chat.json"):
        values = {"model": {"name": str(base)}, "data": {"chat_template": written}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(values))
        recipe = load_recipe(tmp_path / "recipe.yaml")
        assert rendered(load_chat(recipe)) == "User: Q\nAssistant: "
        assert "loop.first" in dump_recipe(recipe)


@pytest.mark.parametrize(
    ("written", "message"),
    [("absent.jinja", "can't be read"), ("{% for %}", "not valid Jinja"), ("{{ prompt }}", "leaves the prompt out")],
)
def test_a_wrong_template_is_refused(base, written, message):
    with pytest.raises(InputError, match=message):
        chat_of(base, f"data.chat_template={written}")


def test_an_option_that_the_template_never_reads_is_named(base, caplog):
    template = f"data.chat_template={PLAIN}{{% if enable_thinking %}}enable_thinkng{{% endif %}}"
    chat_of(base, template, "data.chat_template_options={enable_thinking: false, documents: null}")
    assert not caplog.messages
    chat_of(base, template, "data.chat_template_options={enable_thinkng: false}")
    assert "never reads enable_thinkng. Did you mean enable_thinking?" in caplog.text
    chat_of(base, "data.chat_template=false", "data.chat_template_options={mood: calm}")
    assert "nothing reads mood" in caplog.text


def test_a_message_whose_role_the_template_skips_is_refused(base):
    template = "{% for m in messages if m.role in ('user', 'assistant', 'ipython') %}{{ m.content }}{% endfor %}"
    chat = chat_of(base, f"data.chat_template={template}")
    assert rendered(chat, [user("Q"), {"role": "ipython", "content": "7"}]) == "Q7"
    with pytest.raises(InputError, match="leaves out messages with the role 'User'"):
        rendered(chat, [{"role": "User", "content": "Q"}])
    with pytest.raises(InputError, match="leaves out messages with the role 'human'"):
        chat.encode_turns([user("Q")], [assistant("A"), {"role": "human", "content": "R"}, assistant("B")], None)


def test_a_named_tokenizer_brings_its_template_and_its_stop_tokens(base, tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 5}')
    chat = chat_of(base, f"model.tokenizer={tmp_path}")
    assert rendered(chat) == "u:Q;a:"
    assert chat.stop_ids == {2, 5}


def test_a_tokenizer_that_does_not_fit_the_model_is_refused(base, tmp_path):
    with pytest.raises(InputError, match=r"model\.tokenizer: there is no folder"):
        chat_of(base, f"model.tokenizer={tmp_path}/absent")
    with pytest.raises(InputError, match=r"model\.tokenizer: .* has no tokenizer that loads"):
        chat_of(base, f"model.tokenizer={tmp_path}")
    chats.save_tokenizer(tmp_path, TEMPLATE, ["<end>"])
    with pytest.raises(InputError, match="has 257 ids, and the model has only"):
        chat_of(base, f"model.tokenizer={tmp_path}")
    save_tokenizer(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=r"does not give '[ab]' the id"):
        chat_of(base, f"model.tokenizer={tmp_path}")


def test_a_stop_string_that_is_a_special_token_is_a_stop_token_and_a_spelt_line_break_is_named(base, caplog):
    chat = chat_of(base, "data.chat_template=false", r"generation.stop=['<s>', '\nQ:']")
    assert (chat.stop_ids, chat.stop_strings) == ({1, 2}, (r"\nQ:",))
    assert "has a backslash and an n" in caplog.text


ENVIRONMENT = """
from nemo_rl_mg import Feedback

class Twice:
    asked = False
    def reset(self, row, messages):
        return None
    def step(self, reply):
        messages = [] if self.asked else [{"role": "user", "content": "Sure?"}]
        self.asked = True
        return Feedback(messages, 1.0)
"""


@pytest.mark.slow
def test_a_stop_string_ends_each_turn_and_the_template_does_not_repeat_it(tmp_path):
    chats.save_tokenizer(tmp_path, None, ["<end>"])
    (tmp_path / "twice.py").write_text(ENVIRONMENT)
    settings = [f"data.chat_template={PLAIN}", r'generation.stop=["\nUser:"]', "reward=null"]
    settings.append(f"environment.name={tmp_path}/twice.py:Twice")
    with scene(tmp_path, ["Q"], lambda *_: "42\nUser: and on", *settings) as played:
        sample = played.roll_out()[0]
    assert sample.finished
    text = played.chat.decode(sample.branches[0].tokens)
    assert text == "User: Q\nAssistant: 42\nUser: Sure?\nAssistant: 42\nUser:"


HUGE = "word " * 400_000


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": HUGE, "answer": 1}, []),
        ({"prompt": HUGE + "<s>", "answer": 1}, []),
        ({"prompt": [user("Q")] * 5000, "answer": 1}, ["data.chat_template={{ raise_exception('rendered') }}"]),
        ({"prompt": HUGE, "completion": HUGE}, ["algorithm.name=sft"]),
        ({"prompt": "Q", "completion": HUGE}, ["algorithm.name=sft"]),
        ({"prompt": "Q", "completion": "a</s>" + HUGE}, ["algorithm.name=sft", "data.chat_template=false"]),
        ({"messages": [user("Q"), assistant("A"), user(HUGE), assistant("A")]}, ["algorithm.name=sft"]),
        ({"messages": [user("Q" * 50), assistant("A" * 50)] * 2000}, ["algorithm.name=sft"]),
    ],
    ids=["prompt", "special token", "messages", "both", "completion", "plain completion", "later turn", "many turns"],
)
def test_only_the_beginning_of_a_huge_row_is_tokenised(small_model, tmp_path, row, settings):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    values = {"model": {"name": str(small_model("llama"))}, "data": {"train": str(tmp_path / "a.jsonl")}}
    recipe = load_recipe(values, ["data.long_prompts=refuse", *settings])
    with pytest.raises(InputError, match=r"has at least \d{4,5} tokens"):
        Prompts(Dataset(recipe, "train"), load_chat(recipe), recipe, longest=100).draw(0)


@pytest.mark.slow
def test_a_base_model_trains_and_its_exports_have_the_recipes_template_and_stop_tokens(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    stops = [*"0123456789abcdef"]
    recipe = runs.write_recipe(
        tmp_path,
        model,
        data={"chat_template": PLAIN + "{# ${x} #}"},
        generation={"stop": [*stops, "<s>"]},
        train={"steps": 1},
        output={"save_every": 1},
    )
    runs.train(recipe, f"model.tokenizer={base}")

    rows = runs.rollouts(tmp_path / "run", 1)
    assert all(row["prompt"].startswith("User: Count") for row in rows)
    assert not any(set(row["response"][:-1]) & set(stops) for row in rows)
    stopped = [row for row in rows if row["response"][-1:] in stops]
    assert stopped and all(row["finished"] for row in stopped)

    runs.command("export", tmp_path / "run", tmp_path / "again")
    for folder in (tmp_path / "run/hf", tmp_path / "again"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template([user("Q")], tokenize=False) == "User: Q"
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [1, 2]
