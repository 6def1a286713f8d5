import asyncio
import json

import numpy as np
import psutil
import pytest

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards.calling import RewardInput
from nemo_rl_mg.rewards.pool import RewardPool
from tests.support.runs import wait_until

FUNCTIONS = """
import asyncio, os, subprocess, sys

def verl(data_source, solution_str, ground_truth, extra_info, absent, scale=1):
    assert (data_source, extra_info, absent) == ("s", {"n": 1}, None)
    return {"score": scale * (solution_str == ground_truth), "length": len(solution_str), "pred": "text"}

async def trl(prompts, completions, completion_ids, level, **columns):
    await asyncio.sleep(0)
    assert prompts == ["Q"] * len(completions) and completion_ids[0] == [4] and "extra_info" in columns
    return [None if text == "skip" else one for text, one in zip(completions, level)]

def unruly(solution_str):
    print("noise")
    if solution_str == "loop":
        with open(__file__ + ".child", "w") as file:
            file.write(str(subprocess.Popen(["sleep", "600"]).pid))
        9 ** 9 ** 9 ** 9
    actions = {"raise": lambda: 1 / 0, "exit": sys.exit, "crash": lambda: os._exit(3), "nan": lambda: float("nan")}
    return actions.get(solution_str, lambda: 1 if solution_str == "fine" else solution_str)()

def unruly_list(completions):
    return [unruly(text) for text in completions]

WAITING = []

async def judge(solution_str):
    if solution_str == "wait":
        await asyncio.sleep(600)
    if solution_str != "slow":
        return unruly(solution_str)
    WAITING.append(1)
    await asyncio.sleep(0.3)
    at_once = len(WAITING)
    WAITING.pop()
    return {"score": 1, "at_once": at_once, "process": os.getpid()}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
    assert (data_sources[0], extra_infos[0]) == ("s", {"n": 1})
    return [{"score": scale * (a == b), "batch": len(solution_strs)} for a, b in zip(solution_strs, ground_truths)]

def trl_logging(completions, **kwargs):
    kwargs["log_metric"]("batch", len(completions))
    kwargs["log_extra"]("length", [len(text) for text in completions])
    kwargs["log_extra"]("shouted", [text.upper() for text in completions])
    return [0] * len(completions)

async def slime(args, sample):
    return {"right": args.scale * (sample.response == sample.label), "n": sample.metadata["n"]}

async def slime_group(args, samples, **kwargs):
    return [len(samples) * (sample.response == sample.label) for sample in samples]

async def slime_removing(args, samples):
    samples[0].remove_sample = True
    return [1] * len(samples)

def short(completions):
    return []

def deaf(text):
    return 1
"""
SPAWNING = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def same(a, b):
    return a == b

def score(solution_str, ground_truth):
    with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
        return pool.submit(same, solution_str, ground_truth).result()
"""


def case_of(response, answer="7", source="s"):
    return RewardInput({"level": 3, "extra_info": {"n": 1}}, "Q", answer, source, response, response, np.array([4]))


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)

    def score(reward, cases, seconds=60):
        recipe = load_recipe({"model": {"name": "a/b"}, "reward": reward})
        scoring = ResolvedScoring(workers=2, timeout_seconds=seconds, max_concurrent_calls=50)
        with RewardPool.of(recipe.replace(scoring=scoring), tmp_path / "rewards.log") as pool:
            return asyncio.run(pool.score([case_of(case) if isinstance(case, str) else case for case in cases]))

    return score


def test_the_math_reward_agrees_with_the_labels_of_gsm8k(shared, score):
    rows = [json.loads(line) for line in (shared / "gsm8k/model_solutions.jsonl").read_text().splitlines()]
    rows = [row[name] | {"answer": row["ground_truth"]} for row in rows for name in row if isinstance(row[name], dict)]
    outcomes = score("math", [case_of(row["solution"], row["answer"]) for row in rows])
    agreed = sum(outcome.score == row["is_correct"] for outcome, row in zip(outcomes, rows, strict=True))
    assert agreed == len(rows) == 800


def test_verl_and_trl_functions_are_weighted_chosen_by_source_and_logged(score):
    rewards = [
        {"function": "mine.py:verl", "weight": 0.5, "options": {"scale": 4}},
        "mine.py:trl",
        {"function": "math", "sources": ["other"]},
    ]
    right, skipped = score(rewards, ["7", "skip"])
    assert (right.score, right.metrics) == (5, {"verl": 4, "verl/length": 1, "trl": 3})
    assert (skipped.score, skipped.failure) == (0, None)
    assert score("mine.py:trl", ["skip"])[0].score is None
    assert score("nemo_rl_mg.rewards:math_reward", ["It is 7"])[0].score == 1


def test_verls_batch_functions_and_slimes_get_their_arguments(score):
    rewards = [
        {"function": "mine.py:verl_batch", "options": {"scale": 3}},
        {"function": "mine.py:slime", "options": {"scale": 5, "reward_key": "right"}},
        "mine.py:slime_group",
    ]
    right, wrong = score(rewards, ["7", "8"])
    assert (right.score, wrong.score) == (3 + 5 + 2, 0)
    assert (right.metrics["verl_batch/batch"], right.metrics["slime/n"]) == (2, 1)
    assert "args has no scale. Set it in this reward's options" in score("mine.py:slime", ["7"])[0].failure


def test_a_sample_that_a_slime_function_removes_is_left_out(score):
    outcomes = score("mine.py:slime_removing", ["7", "8"])
    assert [(outcome.score, outcome.failure) for outcome in outcomes] == [(None, None), (1, None)]


def test_an_installed_slime_gives_the_class_of_its_samples(score, tmp_path):
    (tmp_path / "slime/utils").mkdir(parents=True)
    (tmp_path / "slime/__init__.py").touch()
    (tmp_path / "slime/utils/types.py").write_text(
        "import enum\nclass Sample:\n    own = 4\n    Status = enum.Enum('Status', 'COMPLETED TRUNCATED')"
    )
    (tmp_path / "theirs.py").write_text(
        "from slime.utils.types import Sample\n"
        "def score(args, sample): return sample.own * (sample.status is Sample.Status.COMPLETED)"
    )
    assert score("theirs.py:score", ["7"])[0].score == 4


def test_what_a_trl_function_logs_is_kept(score, tmp_path):
    _, second = score("mine.py:trl_logging", ["a", "bc"])
    assert second.metrics == {"trl_logging": 0, "trl_logging/batch": 2, "trl_logging/length": 2}
    assert '{"shouted": ["A", "BC"]}' in (tmp_path / "rewards.log").read_text()


@pytest.mark.slow
def test_trls_own_rewards_work_as_they_are(score):
    def case(text):
        reply = [{"role": "assistant", "content": text}]
        return RewardInput({"solution": "$7$"}, [], "7", None, text, reply, np.array([4]))

    rewards = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    outcomes = score(rewards, [case(r"<think>Hm.</think>\boxed{7}"), case(r"\boxed{8}")])
    assert [outcome.score for outcome in outcomes] == [2, 0]


@pytest.mark.parametrize(("method", "file"), [("spawn", "grade.py"), ("forkserver", "v1.2 é/json.py")])
def test_a_function_may_grade_in_a_process_that_it_spawns(score, tmp_path, method, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(SPAWNING.format(method=method))
    (outcome,) = score(f"{file}:score", ["7"])
    assert (outcome.score, outcome.failure) == (1, None)


@pytest.mark.parametrize("function", ["unruly", "unruly_list"])
def test_a_function_that_misbehaves_loses_only_that_sample(score, tmp_path, function):
    texts = {
        "raise": "ZeroDivisionError",
        "exit": "SystemExit",
        "crash": "process ended",
        "nan": "nan",
        "loop": "timeout_seconds",
        "1": "not a finite number",
    }
    *failed, fine = score(f"mine.py:{function}", [*texts, "fine"], seconds=2)
    assert fine.score == 1
    for outcome, reason in zip(failed, texts.values(), strict=True):
        assert outcome.score is None
        assert reason in outcome.failure
    child = int((tmp_path / "mine.py.child").read_text())
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 10)


def test_a_list_of_the_wrong_length_is_a_failure(score):
    assert "0 rewards for 1" in score("mine.py:short", ["a"])[0].failure


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("absent.py:verl", "no file absent.py"),
        ("mine.py:vrl", "Did you mean verl"),
        ("mine.py", "must be like"),
        ("mine.py:deaf", "no parameter for the response"),
        ([{"function": "mine.py:unruly", "options": {"x": 1}}], "the option x"),
        (["math", "math"], "two are called math"),
        ([{"function": "math", "sources": ["other"]}], "none has the data source s"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(score, reward, message):
    with pytest.raises(InputError, match=message):
        score(reward, ["7"])


def test_an_async_reward_makes_many_calls_at_once_in_one_process_under_the_cap(score):
    *outcomes, waited = score("mine.py:judge", ["slow"] * 400 + ["wait"], seconds=2)  # for longer than that in all
    assert max(outcome.metrics["judge/at_once"] for outcome in outcomes) == 50
    assert len({outcome.metrics["judge/process"] for outcome in outcomes}) == 1
    assert "timeout_seconds" in waited.failure


@pytest.mark.parametrize("bad", ["raise", "exit", "crash", "loop"])
def test_an_async_call_that_spoils_its_process_loses_only_its_own_sample(score, bad):
    outcomes = score("mine.py:judge", ["slow", bad, "slow"], seconds=1.5)
    assert [outcome.score for outcome in outcomes] == [1, None, 1]
    assert outcomes[1].failure
