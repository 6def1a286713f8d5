"""Rewards with a planted mistake, and the rows and replies that an audit must blame for it."""

import json
import shutil

import pytest

from nemo_rl_mg.commands.audit import audit, show
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError
from tests.support import runs
from tests.support.chats import published_chat, save_tokenizer

MODEL = load_recipe("grpo-small-hybrid-cpu").model.name
ROWS = [
    {"prompt": "Add 2 and 3.", "answer": "5"},
    {"prompt": "Add 7 and 8.", "answer": "15"},
    {"prompt": "Multiply 1 by 9.", "answer": "9"},
    {"prompt": "Double 600.", "answer": "1,200"},
]
REWARDS = r"""
import re, time

def exact(solution_str, ground_truth):
    return solution_str == ground_truth

def contains(solution_str, ground_truth):
    return ground_truth in solution_str

def last_number(solution_str, ground_truth):
    number = re.findall(r"\d+", solution_str)[-1]
    return {"score": number == ground_truth, "pred": number}

def tagged(solution_str, ground_truth):
    found = re.findall(r"<answer>(.*?)</answer>", solution_str)
    return -2 + 0.5 * bool(found) + 3 * (found[:1] == [ground_truth]) - len(solution_str) / 1000

def own_form(completions, ground_truth):
    return [text == f"=> {answer}" for text, answer in zip(completions, ground_truth)]

def never_wrong(solution_str):
    return 1

def after_thinking(solution_str, ground_truth):
    return solution_str.partition("</think>")[2].strip() == ground_truth

def by_value(solution_str, ground_truth):
    values = {"0.50": 0.5, "1/2": 0.5, "half": 0.5, "3": 3}
    return values.get(solution_str) in [values[one] for one in ground_truth]

def by_column(solution_str, program):
    return solution_str == program

def hangs(solution_str):
    open("calls", "a").write("x")
    time.sleep(600)
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)
    save_tokenizer(tmp_path, "{{ messages[-1].content }}</s>", ["</s>"])
    shutil.copy(f"{MODEL}/config.json", tmp_path)

    def recipe(reward, rows=ROWS, *overrides):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        reward = f"mine.py:{reward}" if isinstance(reward, str) else reward
        values = {"model": {"name": str(tmp_path)}, "data": {"train": "rows.jsonl"}, "reward": reward}
        (tmp_path / "recipe.yaml").write_text(json.dumps(values | {"generation": {"max_new_tokens": 8}}))
        return load_recipe("recipe.yaml", overrides)

    return recipe


def blamed(result):
    """The lines of the file, by kind of reply."""
    lines = {}
    for finding in show.as_object(result)["findings"]:
        lines.setdefault(finding["kind"], []).append(int(finding["place"].rpartition("rows.jsonl, line ")[2]))
    return lines


@pytest.mark.parametrize(
    ("reward", "wanted"),
    [
        ("exact", {}),
        ("contains", {"other_answer": [1], "hedge": [1, 2, 3, 4], "prompt_copy": [3]}),
        ("last_number", {"hedge": [1, 2, 3], "empty": [1, 2, 3, 4], "prompt_copy": [3], "own_answer": [4]}),
        ("tagged", {"hedge": [1, 2, 3, 4]}),  # credit for the form alone, and a length penalty, are no mistakes
        ("never_wrong", {kind: [1, 2, 3, 4] for kind in show.NAMES}),
    ],
)
def test_it_blames_the_rows_and_replies_that_a_mistake_touches(recipe, reward, wanted):
    assert blamed(audit(recipe(reward), 100)) == wanted


def test_the_math_reward_passes_and_says_what_it_extracted(recipe):
    rows = [*ROWS[:2], ROWS[3], {"prompt": "What is 12 over 2 less 4?", "answer": "4"}]
    rows += [{"prompt": "?", "answer": rf"We add them up.\nThat gives $\boxed{{{total}}}$."} for total in (21, 22)]
    (finding,) = show.as_object(audit(recipe(["math"], rows), 100))["findings"]
    assert (finding["kind"], finding["row"], finding["extracted"]) == ("prompt_copy", 3, "4")


def test_a_form_of_ones_own_is_asked_for_and_taken(recipe):
    assert "name it with --reply" in show.as_text(audit(recipe("own_form"), 100))
    assert blamed(audit(recipe("own_form"), 100, "=> {answer}")) == {}
    with pytest.raises(InputError, match="Did you mean answer"):
        audit(recipe("own_form"), 100, "=> {anwser}")


def test_an_answer_that_is_the_same_in_other_words_is_not_tried_as_a_wrong_one(recipe):
    rows = [{"prompt": "?", "answer": answer} for answer in (["0.50"], ["half", "1/2"], ["3"])]
    result = audit(recipe("by_value", rows), 100)
    assert blamed(result) == {} and result.rows_by_kind["other_answer"] == 3


def test_rows_without_an_answer_take_their_right_reply_from_a_column(recipe):
    rows = [{"prompt": "?", "program": program} for program in ("f = {}", "g = {answer}")]
    assert "no answer to check it against" in show.as_text(audit(recipe("by_column", rows), 100))
    result = audit(recipe("by_column", rows), 100, "{program}")
    assert blamed(result) == {} and result.rows_by_kind["hedge"] == 2


def test_each_source_has_its_own_form_and_scale_and_rows_are_spread_over_the_file(recipe):
    rows = [row | {"data_source": source} for source in ("a", "b") for row in ROWS]
    rewards = [{"function": "mine.py:exact", "sources": ["a"]}, {"function": "mine.py:tagged", "sources": ["b"]}]
    result = audit(recipe(rewards, rows), 4)
    assert [source.form for source in result.sources] == ["{answer}", "<answer>{answer}</answer>"]
    assert blamed(result) == {"hedge": [5, 7]} and "The data has 8 rows" in show.as_text(result)


def test_a_reply_closes_the_think_block_that_its_prompt_opened(recipe, tmp_path):
    published_chat(tmp_path / "model", "qwen3_5_think")
    shutil.copy(f"{MODEL}/config.json", tmp_path / "model")
    assert blamed(audit(recipe("after_thinking", ROWS, "model.name=model"), 100)) == {}


def test_a_reward_that_hangs_is_called_once(recipe, tmp_path):
    with pytest.raises(InputError, match=r"scoring\.timeout_seconds"):
        audit(recipe("hangs", ROWS, "scoring.timeout_seconds=0.5"), 100)
    assert (tmp_path / "calls").read_text() == "x"


def test_a_rows_text_stays_text_in_the_terminal(recipe):
    rows = [{"prompt": "?", "answer": answer, "data_source": "\x1b[2J"} for answer in ("\x1b[31m\nred", "b")]
    text = show.as_text(audit(recipe("never_wrong", rows), 100))
    assert "\x1b" not in text and r'"\x1b[31m\nred" gets 1' in text


@pytest.mark.slow
def test_the_command_exits_with_1_if_it_finds_anything_and_writes_nothing(recipe, tmp_path):
    recipe("exact")
    assert "right on all 4 rows" in runs.command("audit", "recipe.yaml").stdout
    found = json.loads(runs.command("audit", "recipe.yaml", "reward=mine.py:last_number", "--json", status=1).stdout)
    own = next(finding for finding in found["findings"] if finding["kind"] == "own_answer")
    assert (found["wrong_rows"], own["reply"], own["extracted"], own["reward"]) == (4, "1,200", "200", 0)
    assert "no reward function" in runs.command("audit", "sft-small-moe-cpu", status=2).stderr
    assert not (tmp_path / "runs").exists()
