"""Episodes of several turns. A script stands in for the model, since no small one calls tools."""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompts
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.environment import load_environment
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.samples import to_batch
from nemo_rl_mg.rollout.scheduler import RolloutScheduler
from nemo_rl_mg.rollout.tool_calls import ToolCall, read_tool_calls
from tests.support.models import save_tokenizer

CALCULATOR = f"{bundled_recipes()['quickstart'].parent}/examples/calculator.py:Calculator"
CALL = '<tool_call>{"name": "calculate", "arguments": {"expression": "6 * (3 + 4)"}}</tool_call>'
# Like Qwen3's, it drops the thinking of earlier turns.
REWRITING = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}a:"
)
ENVIRONMENTS = """
import asyncio, threading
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
"""


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path, REWRITING)
    (tmp_path / "moody.py").write_text(ENVIRONMENTS)

    @contextmanager
    def make(texts, script, *overrides):
        (tmp_path / "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": text, "answer": 42}) + "\n" for text in texts)
        )
        recipe = load_recipe({"model": {"name": "a/b"}, "data": {"train": "rows.jsonl"}}, overrides)
        chat = Chat(tmp_path, recipe.data)

        async def complete(request):
            text = script(chat.decode(request.prompt, markup=True), request)
            # A pad token does not survive decoding and encoding again.
            ids = np.array([0, *chat.encode(text), 2], np.int32)[: request.max_new_tokens]
            return Completion(request.id, ids, -np.ones(len(ids), np.float32), ids[-1] == 2, versions=0 * ids)

        @contextmanager
        def reserve(tokens):
            yield complete

        prompts = Prompts(Dataset(recipe, "train"), chat, recipe, 100, getattr(load_environment(recipe), "tools", None))
        with RewardPool(recipe.rewards, ResolvedScoring(workers=1), tmp_path / "log") as rewards:
            episodes = Episodes(recipe, chat, rewards, SimpleNamespace(reserve=reserve, running_since=0), 100)
            yield SimpleNamespace(
                chat=chat, prompts=prompts, episodes=episodes, scheduler=RolloutScheduler(recipe, episodes, prompts, 0)
            )

    return make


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
    assert contexts == {tuple(batch.tokens[:start].tolist()) for start in sample.starts}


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
    assert (len(sample.tokens) - len(prompt.ids), sample.finished) == (14, False)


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


@pytest.mark.parametrize(("texts", "filtered"), [([*"abc", "mixed", "mixed"], True), ([*"abc"], True)])
def test_dynamic_sampling_fills_the_step_with_groups_that_differ_while_there_are_any(scene, texts, filtered):
    def script(context, request):
        return "42" if "mixed" in context and request.id % 2 else "0"

    with scene(texts, script, "algorithm.name=dapo", "train.prompts_per_step=3") as made:
        ((samples, metrics),) = take_steps(made.scheduler, 1)
    assert (len(samples), metrics["filtered_groups"] > 0) == (24, filtered)
    assert sum(sample.reward for sample in samples) == 12 * ("mixed" in texts)


@pytest.mark.parametrize(
    "text",
    [
        'Sure {x} <tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>',
        '<TOOLCALL>[{"name": "f", "arguments": {"a": "1"}}]</TOOLCALL>',
        '<|python_tag|>{"name": "f", "parameters": {"a": "1"}}',
        "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": "1"}\n```<｜tool▁call▁end｜>',
        '<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": "1"}<｜tool▁call▁end｜>',
    ],
)
def test_a_tool_call_is_read_in_each_familys_form_but_not_while_thinking(text):
    assert read_tool_calls(text) == [ToolCall("f", {"a": "1"})]
    assert read_tool_calls(f"<think>{text}</think>" + '{"name": "f", "arguments": {') == []
