"""What rollouts hold, and scoring them again. The oracle is a rollout that had the new reward from the start."""

import json
import shutil

import pytest

from nemo_rl_mg.commands.report.page import render
from nemo_rl_mg.commands.rescore import rescore, show
from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.rollout.sampler import request_seed
from nemo_rl_mg.trainer.directory import json_lines
from nemo_rl_mg.trainer.recording import rollout_rows
from tests.support import runs
from tests.support.chats import save_tokenizer
from tests.support.scripted import scene

MODEL = load_recipe("grpo-small-hybrid-cpu").model.name
ROWS = [
    {"prompt": "2 + 3?", "answer": "5", "data_source": "sums", "bonus": 0.25},
    {"prompt": "7 + 8?", "answer": "15", "data_source": "sums", "bonus": 0.5},
]
REPLIES = [["5", "2 + 3 = 5", "5 or 6"], ["15", "16", "15"]]  # each row's first ones
TEMPLATE = "{% for message in messages %}{{ message.role }}:{{ message.content }}</s>{% endfor %}assistant:"
CODE = r"""
import json, re, urllib.request
from nemo_rl_mg import Feedback

def first(solution_str, ground_truth):
    number = re.findall(r"\d+", solution_str)[0]
    return {"score": number == ground_truth, "extracted": number, "length": len(solution_str)}

def last(solution_str, ground_truth):
    number = re.findall(r"\d+", solution_str)[-1]
    return {"score": number == ground_truth, "extracted": number}

def everything(completions, completion_ids, bonus):
    return [len(str(text)) + sum(ids) + one for text, ids, one in zip(completions, completion_ids, bonus)]

def by_progress(completions, trainer_state):
    return [trainer_state.global_step + trainer_state.epoch] * len(completions)

def fragile(solution_str):
    return 1 / (solution_str != "16")

class Doubter:
    def reset(self, row, messages):
        self.replies = []
    def step(self, reply):
        self.replies.append(reply.text)
        if reply.text == "16":
            raise ValueError
        return Feedback([{"role": "user", "content": "Sure?"}] * (len(self.replies) == 1), reward=10)

def agent(messages, base_url, api_key):
    for system in ("One.", "Two."):
        body = json.dumps({"messages": [{"role": "system", "content": system}, *messages]}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        urllib.request.urlopen(request).read()
    return {"score": 100, "calls": 2}
"""


def script(context, request):
    """By the seed, since episodes come in any order."""
    for row, replies in enumerate(REPLIES):
        for index, reply in enumerate(replies):
            if request.seed == request_seed(0, None, row, index, turn=0):
                return reply
    return "It is 5."


@pytest.fixture
def roll_out(tmp_path, monkeypatch):
    """Writes a run directory of one step, and gives the lines of its rollouts."""
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path, TEMPLATE, ["</s>"])
    config = hub.read_config(MODEL)
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 512}))
    (tmp_path / "mine.py").write_text(CODE)

    def roll_out(reward, *overrides, rows=ROWS, run="run"):
        settings = [f"model.name={tmp_path}", "generation.samples_per_prompt=3", "generation.max_new_tokens=100"]
        settings += ["data.shuffle=false", "train.seed=0", "data.system_prompt=Add.", f"reward={reward}", *overrides]
        with scene(tmp_path, rows, script, *settings) as made:
            lines = rollout_rows(made.roll_out(), made.chat, advantages={})
        write_lines(tmp_path / run, lines)
        (tmp_path / run / "recipe.yaml").write_text(dump_recipe(made.recipe))
        return runs.rollouts(tmp_path / run, 1)

    return roll_out


def write_lines(run, lines):
    (run / "rollouts").mkdir(parents=True, exist_ok=True)
    (run / "rollouts/step_000001.jsonl").write_text(json_lines(lines))


def as_released(lines):
    """With only the fields that release 6633f5b wrote."""
    fields = "group prompt response reward advantage finished prompt_ids response_ids logprobs versions is_sampled"
    return [{key: line[key] for key in fields.split() if key in line} for line in lines]


def test_a_rollout_has_its_row_each_score_and_the_extracted_answer(roll_out, tmp_path):
    line = roll_out("[mine.py:first, {function: mine.py:last, weight: 0.5}]")[1]
    assert line["place"] == f"{tmp_path}/rows.jsonl, line 1"
    assert (line["split"], line["row"], line["source"], line["answer"]) == ("train", 0, "sums", "5")
    assert (line["scores"], line["reward"], line["extracted"]) == ({"first": 0, "first/length": 9, "last": 1}, 0.5, "2")


def test_an_answer_that_is_huge_or_not_json_is_stored_as_short_text(roll_out):
    rows = [ROWS[0] | {"answer": float("nan")}, ROWS[1] | {"answer": ["x"] * 10**5}]
    lines = roll_out("mine.py:first", rows=rows)
    assert lines[0]["answer"] == "nan" and lines[-1]["answer"] == str(rows[1]["answer"])[:10_000]


@pytest.mark.parametrize(
    "task",
    [
        "agent.name=null",
        pytest.param("environment.name=mine.py:Doubter", marks=pytest.mark.slow),
        pytest.param("agent.name=mine.py:agent", marks=pytest.mark.slow),
    ],
)
def test_it_gives_what_a_run_with_the_new_reward_would_have(roll_out, tmp_path, task):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    new = "[mine.py:last, mine.py:everything]"
    old_lines = roll_out("mine.py:first", task, rows=rows)
    wanted = roll_out(new, task, rows=rows, run="other")
    result = rescore(tmp_path / "run", [f"reward={new}"], tmp_path / "again")
    assert runs.rollouts(tmp_path / "again", 1) == wanted != old_lines
    assert runs.rollouts(tmp_path / "run", 1) == old_lines
    assert result.left_alone == ("environment" in task)
    assert not rescore(tmp_path / "again").changes


def test_it_counts_and_shows_what_changed(roll_out, tmp_path):
    roll_out("mine.py:first")  # 1 0 1, and 1 0 1
    result = rescore(tmp_path / "run/rollouts/step_000001.jsonl", ["reward=mine.py:last"])  # 1 1 0, and 1 0 1
    figures = show.as_object(result)
    counts = [figures[name] for name in ("samples", "raised", "lowered", "groups", "reordered_groups")]
    assert counts == [6, 1, 1, 2, 1]
    assert '"2 + 3 = 5": 0 -> 1, extracted "2" -> "5"' in show.as_text(result)

    doubled = rescore(tmp_path / "run/rollouts", ["reward=[{function: mine.py:first, weight: 2}]"]).total
    assert (doubled.raised, doubled.reordered_groups) == (4, 0)

    failing = rescore(tmp_path / "run", ["reward=mine.py:fragile"])
    assert failing.total.lost == 1 and "ZeroDivisionError" in show.as_text(failing)


@pytest.mark.parametrize("is_from_a_release", [False, True])
def test_a_mended_answer_counts_and_a_row_that_has_moved_is_refused(roll_out, tmp_path, is_from_a_release):
    lines = roll_out("mine.py:first")
    if is_from_a_release:
        write_lines(tmp_path / "run", as_released(lines))
    (tmp_path / "rows.jsonl").write_text(json_lines([ROWS[0], ROWS[1] | {"answer": "16"}]))
    changes = rescore(tmp_path / "run").changes
    assert [(change.response, change.reward_after) for change in changes] == [("15", 0), ("16", 1), ("15", 0)]

    (tmp_path / "rows.jsonl").write_text(json_lines(ROWS[::-1]))
    with pytest.raises(InputError, match="no longer has its prompt there"):
        rescore(tmp_path / "run", output=tmp_path / "again")
    assert not list(tmp_path.glob("*again*"))


@pytest.mark.slow
def test_a_releases_samples_say_what_they_lack(roll_out, tmp_path):
    write_lines(tmp_path / "run", as_released(roll_out("mine.py:first")))
    assert "2 of 6 saved samples" in render([tmp_path / "run"], ["reward=0"])
    with pytest.raises(InputError, match=r"saved without their source.*rescore"):
        render([tmp_path / "run"], ["source=sums"])
    rescore(tmp_path / "run", output=tmp_path / "again")
    assert "1 of 6 saved samples" in render([tmp_path / "again"], ["source=sums", "extracted=16"])

    write_lines(tmp_path / "run", as_released(roll_out("mine.py:first", "environment.name=mine.py:Doubter")))
    with pytest.raises(InputError, match="saved without scored_messages"):
        rescore(tmp_path / "run")


def test_bad_input_is_named(roll_out, tmp_path):
    lines = roll_out("mine.py:first")
    shutil.copy(tmp_path / "run/rollouts/step_000001.jsonl", tmp_path / "stray.jsonl")
    for path, message in (("nowhere", "There is no"), (".", "no saved samples"), ("stray.jsonl", "recipe.yaml")):
        with pytest.raises(InputError, match=message):
            rescore(tmp_path / path)
    with pytest.raises(InputError, match="already exists"):
        rescore(tmp_path / "run", output=tmp_path / "run")
    for line, message in (([], "line 2"), (lines[1] | {"reward": "1"}, "its reward"), ({"group": 0}, "has no 'fin")):
        write_lines(tmp_path / "run", [lines[0], line])
        with pytest.raises(InputError, match=message):
            rescore(tmp_path / "run")


@pytest.mark.slow
def test_a_runs_samples_are_scored_again_and_trained_on(small_model, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    recipe = runs.write_recipe(tmp_path, small_model("llama"), validation={"every": 2})
    own = load_recipe(recipe).reward
    runs.train(recipe, f"reward=[{own}, {tmp_path}/mine.py:by_progress]")
    run = tmp_path / "run"
    validations = {row["step"]: row["validation/reward"] for row in runs.read_metrics(run) if row["step"] != 1}
    assert sorted(file.name for file in run.glob("validation/*")) == [f"step_00000{n}.jsonl" for n in validations]
    assert "4 of 108 saved samples" in render([run], ["split=validation", "step=2"])

    same = json.loads(runs.command("rescore", run, "--json").stdout)
    assert (same["samples"], same["changes"]) == (108, [])
    for step, reward in validations.items():
        assert same["files"][f"validation {step}"]["reward_after"] == pytest.approx(reward)

    (tmp_path / "new.py").write_text("def length(solution_str):\n    return len(solution_str)\n")
    runs.command("rescore", run, "reward=new.py:length", "--output", "new", cwd=tmp_path)
    runs.command("train", recipe, "train.from_rollouts=new", "train.steps=1", "output.dir=again", cwd=tmp_path)
    lengths = [len(line["response"]) for line in runs.rollouts(run, 1)]
    assert runs.steps_of(tmp_path / "again")[0]["train/reward"] == pytest.approx(sum(lengths) / len(lengths))
