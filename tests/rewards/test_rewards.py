import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rewards import math_reward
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

def short(completions):
    return []

def deaf(text):
    return 1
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


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        (r"So 3, and \boxed{42}. In 2 steps.", "42", 1),
        (r"\boxed{41} No: \boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{(1, 2)}", "(2,1)", 0),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{5\text{ cm}}", "5", 1),
        ("First 7.\nAnswer: 42\nThat took 3 steps", "42", 1),
        ("**Final Answer:** $1,234.50", "1234.5", 1),
        (r"Answer: $\frac{3}{4}$", "3/4", 1),
        ("Answer: 18 dollars a day.", 18, 1),
        ("Answer: 41 or 42", "42", 0),
        ("Answer: B", "B", 1),
        ("6 * 7\n#### 42", "Six sevens.\n#### 42", 1),
        ("#### Step 1\nIt comes to 42.", "42", 1),
        ("It is 7.", "007", 1),
        ("That makes 1.5", "1.50", 1),
        ("10 - 13 = -3", "-3", 1),
        ("10 - 13 = -3", "3", 0),
        ("pages 10-13", "13", 1),
        ("1000001", "1000000", 0),
        ("0.0000001", "0", 0),
        ("42, or maybe 43", "42", 0),
        (r"The root is $\sqrt{2}$.", r"\sqrt2", 1),
        (r"<think>\boxed{42}</think> I don't know", "42", 0),
        (r"\boxed{41}</think> 42", "42", 1),
        (r"<think>\boxed{42}", "42", 0),
        (r"\boxed{42", "41", 0),
        ("3", ["2", "3"], 1),
        ("", "0", 0),
        ("1/0", "0", 0),
        ("9" * 10_000, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_math_reward_reads_the_final_answer(response, answer, reward):
    assert math_reward(response, answer) == reward


def test_the_math_reward_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_reward, r"\boxed{\frac{2}{4}}", "0.5").result() == 1


def test_the_math_reward_runs_no_text_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for form in ("{}", "Answer: {}", r"\boxed{{{}}}", r"\boxed{{\text{{{}}}}}", r"\boxed{{\{{1, {}\}}}}", "#### 1+{}"):
        assert math_reward(form.format(code), r"\pi") == 0
    assert not (tmp_path / "ran").exists()


def test_the_math_reward_agrees_with_the_labels_of_gsm8k(shared, score):
    rows = [json.loads(line) for line in (shared / "gsm8k/model_solutions.jsonl").read_text().splitlines()]
    rows = [row[name] | {"answer": row["ground_truth"]} for row in rows for name in row if isinstance(row[name], dict)]
    outcomes = score("math", [case_of(row["solution"], row["answer"]) for row in rows])
    agreed = sum(outcome.score == row["is_correct"] for outcome, row in zip(outcomes, rows, strict=True))
    assert agreed >= 0.999 * len(rows) > 0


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
