"""Episodes of several turns. A script stands in for the model, since no small one calls tools."""

import asyncio
import json

import pytest

from nemo_rl_mg.config import bundled_recipes
from nemo_rl_mg.rollout.samples import to_batch
from tests.support import scripted
from tests.support.models import save_tokenizer
from tests.support.runs import wait_until

CALCULATOR = f"{bundled_recipes()['quickstart'].parent}/examples/calculator.py:Calculator"
CALL = '<tool_call>{"name": "calculate", "arguments": {"expression": "6 * (3 + 4)"}}</tool_call>'
# Like Qwen3's, it drops the thinking of earlier turns.
REWRITING = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}a:"
)
ENVIRONMENTS = """
import asyncio, json, sqlite3, threading
from nemo_rl_mg import Feedback

class Moody:
    async def reset(self, row, messages):
        self.mood = row["prompt"]
        await asyncio.sleep(0.01)
    def step(self, reply):
        if self.mood == "hang":
            threading.Event().wait()
        more = Feedback([{"role": "user", "content": "?"}], 1)
        return {"raise": lambda: 1 / 0, "wrong": dict, "chatty": lambda: more}.get(self.mood, Feedback)()

class Careful(Moody):
    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # which refuses any other thread
    def step(self, reply):
        self.database.execute("select 1")
        return super().step(reply)
    def on_limit(self, reply):
        return 10 * len(reply.text)
    def close(self):
        if self.mood != "hang":
            self.database.close()
        open(f"closed-{self.mood}", "w").close()

class CarefulAsync:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
    async def reset(self, row, messages):
        self.mood = row["prompt"]
    async def step(self, reply):
        await asyncio.sleep(600 if self.mood == "hang" else 0)
        return Feedback(reward=1)
    async def close(self):
        self.database.close()
        open(f"closed-{self.mood}", "w").close()

class Workshop:
    def reset(self, row, messages):
        if row["prompt"] == "own":
            self.tools = [{"function": {"name": "saw", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
    def step(self, reply):
        if not reply.tool_calls:
            return Feedback()
        return Feedback([{"role": "tool", "content": json.dumps(reply.tool_calls[0].arguments) + "</s>"}])
"""


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path, REWRITING)
    (tmp_path / "moody.py").write_text(ENVIRONMENTS)

    # A pad token does not survive decoding and encoding again.
    return lambda *arguments: scripted.scene(tmp_path, *arguments, first_ids=[0])


def test_a_tool_is_called_and_only_the_sampled_ids_are_trained(scene):
    contexts = set()

    def script(context, request):
        contexts.add(tuple(request.prompt.tolist()))
        return "It is " + context.split("t:")[1][:2] if "t:" in context else f"<think>hm</think>{CALL}"

    with scene(["Q"], script, f"environment.name={CALCULATOR}") as made:
        sample = asyncio.run(made.episodes.roll_out_group(made.prompts.draw(0)))[0]
    batch, first, second = to_batch([sample], 0), f"<pad><think>hm</think>{CALL}</s>", "<pad>It is 42</s>"
    assert made.chat.tokenizer.decode(batch.tokens) == f"[calculate]u:Q</s>a:{first}t:42</s>a:{second}".replace(
        "</s>a", "</s>\na"
    ).replace("</s>t", "</s>\nt")
    assert made.chat.tokenizer.decode(batch.tokens[batch.is_response]) == first + second
    assert (sample.reward, sample.finished, len(batch["generator_logprobs"])) == (1, True, batch.is_response.sum())
    assert contexts == {tuple(batch.tokens[:start].tolist()) for start in sample.branches[0].starts}


def test_an_environment_that_fails_or_hangs_loses_only_its_episode(scene):
    overrides = (
        "environment.name=moody.py:Moody",
        "reward=null",
        "environment.timeout_seconds=1",
        "environment.max_turns=3",
    )
    with scene(
        ["raise", "hang", "wrong", "chatty"], lambda *_: "hi", *overrides, "generation.samples_per_prompt=1"
    ) as made:
        *failed, chatty = (asyncio.run(made.episodes.roll_out_group(prompt))[0] for prompt in made.prompts)
    for sample, reason in zip(failed, ["ZeroDivisionError", "timeout_seconds", "must give Feedback"], strict=True):
        assert sample.reward is None
        assert reason in sample.failure
    assert (chatty.reward, chatty.finished, len(chatty.completions)) == (3, False, 3)


def test_an_episode_stays_within_its_tokens(scene):
    with scene(["chatty"], lambda *_: "hi", "environment.name=moody.py:Moody", "generation.max_new_tokens=14") as made:
        sample = asyncio.run(made.episodes.roll_out_group(prompt := made.prompts.draw(0)))[0]
    assert (len(sample.branches[0].tokens) - len(prompt.ids), sample.finished) == (14, False)


ONE_EACH = ("reward=null", "generation.samples_per_prompt=1", "environment.timeout_seconds=1")


@pytest.mark.parametrize("name", ["Careful", "CarefulAsync"])
def test_an_environment_stays_on_one_thread_and_is_closed_however_it_ends(scene, tmp_path, name):
    moods = ["fine", "raise", "hang", "chatty"]
    with scene(moods, lambda *_: "hi", f"environment.name=moody.py:{name}", *ONE_EACH) as made:
        assert made.roll_out()[0].failure is None
    assert {file.name for file in tmp_path.glob("closed-*")} == {f"closed-{mood}" for mood in moods}


def test_a_cancelled_episode_is_closed(scene, tmp_path):
    with scene(["fine"], lambda *_: asyncio.sleep(600), "environment.name=moody.py:Careful", *ONE_EACH) as made:
        with pytest.raises(TimeoutError):
            made.run(asyncio.wait_for(made.episodes.roll_out_group(made.prompts.draw(0)), 0.5))
        wait_until((tmp_path / "closed-fine").exists, 10)


@pytest.mark.parametrize(
    ("limit", "reward"),
    [("environment.max_turns=2", 2 + 50), ("generation.max_new_tokens=4", 30), ("generation.max_new_tokens=9", 1 + 50)],
)
def test_an_episode_that_runs_out_is_still_scored_by_its_environment(scene, limit, reward):
    with scene(["chatty", "fine"], lambda *_: "hello", "environment.name=moody.py:Careful", *ONE_EACH, limit) as made:
        chatty, fine = made.roll_out()
    assert (chatty.reward, chatty.finished) == (reward, False)
    assert fine.reward == (30 if reward == 30 else 0)


def test_tools_differ_by_row_and_give_arguments_their_types_and_a_result_stays_text(scene):
    rows = [{"prompt": "own"}, {"prompt": "column", "tools": json.dumps([{"function": {"name": "drill"}}])}]
    rows.append({"prompt": "names", "tools": ["saw"]})

    def script(context, request):
        return "Done." if "t:" in context else "<function=saw><parameter=n>3</parameter></function>"

    with scene(rows, script, "environment.name=moody.py:Workshop", *ONE_EACH) as made:
        samples = made.roll_out()
    assert [sample.failure for sample in samples] == [None] * 3
    branches = [sample.branches[0] for sample in samples]
    assert [made.chat.decode(branch.prompt_ids).partition("u:")[0] for branch in branches] == ["[saw]", "[drill]", ""]
    assert [branch.messages[2]["content"] for branch in branches[:2]] == ['{"n": 3}</s>', '{"n": "3"}</s>']
    assert branches[0].tokens.tolist().count(2) == 4  # one for each message


def take_steps(scheduler, steps):
    async def take():
        return [await scheduler.take(step) for step in range(1, steps + 1)]

    return [(drawn.samples, drawn.metrics) for drawn in asyncio.run(take())]


def test_equal_prompts_are_separate_groups_of_the_batch(scene):
    with scene(["Q", "Q", "Q"], lambda *_: "42", "train.prompts_per_step=3", "generation.samples_per_prompt=2") as made:
        ((samples, _),) = take_steps(made.scheduler, 1)
    assert to_batch(samples, 0).groups.tolist() == [0, 0, 1, 1, 2, 2]


def test_asynchronous_training_does_not_starve_on_a_request_that_never_returns(scene):
    overrides = (
        "train.max_staleness=1",
        "cluster.devices_per_node=2",
        "generation.dedicated_devices=1",
        "train.steps=10",
    )
    with scene(
        [*"abcde", "hang"],
        lambda *_: "hi",
        "environment.name=moody.py:Moody",
        "reward=null",
        "train.prompts_per_step=2",
        *overrides,
    ) as made:
        steps = take_steps(made.scheduler, 10)
    assert [len(samples) for samples, _ in steps] == [16] * 10
    assert sum(metrics["abandoned_groups"] for _, metrics in steps) >= 3


def test_neither_a_long_sample_nor_a_slower_source_is_given_up(scene):
    rows = [{"prompt": text, "answer": 1, "data_source": "quick"} for text in [*"abcd", "long"]]
    rows.append({"prompt": "tardy", "answer": 1, "data_source": "slow"})

    def script(context, request):
        if "long" in context:  # 100 times the tokens, in 75 times the time
            return asyncio.sleep(1.5, "x" * 298)
        return asyncio.sleep(3 if "tardy" in context else 0.02, "x")

    sections = ("train.max_staleness=1", "train.prompts_per_step=1", "generation.samples_per_prompt=1")
    with scene(rows, script, *sections, "data.shuffle=false") as made:
        steps = take_steps(made.scheduler, 6)
    assert [samples[0].prompt.example.prompt for samples, _ in steps] == [row["prompt"] for row in rows]


@pytest.mark.parametrize(("texts", "filtered"), [([*"abc", "mixed", "mixed"], True), ([*"abc"], True)])
def test_dynamic_sampling_fills_the_step_with_groups_that_differ_while_there_are_any(scene, texts, filtered):
    def script(context, request):
        return "42" if "mixed" in context and request.id % 2 else "0"

    with scene(texts, script, "algorithm.name=dapo", "train.prompts_per_step=3") as made:
        ((samples, metrics),) = take_steps(made.scheduler, 1)
    assert (len(samples), metrics["filtered_groups"] > 0) == (24, filtered)
    assert sum(sample.reward for sample in samples) == 12 * ("mixed" in texts)
