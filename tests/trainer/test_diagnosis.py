"""What a run says of its own samples, and how it reads them back."""

import json

import numpy as np
import pytest

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rollout.samples import Sample, to_batch
from nemo_rl_mg.rollout.saved import SavedRollouts, check_saved_rollouts
from nemo_rl_mg.trainer.diagnosis import Diagnosis
from nemo_rl_mg.trainer.summaries import usable


def samples_of(groups, finished=True):
    samples = []
    for position, rewards in enumerate(groups):
        prompt = Prompt(position, Example({}, "", None, None), "", np.array([1], np.int32))
        for reward in rewards:
            sample = Sample.of_one_reply(prompt, Completion(0, np.array([2], np.int32), None, finished))
            sample.reward, sample.failure = (None, reward) if isinstance(reward, str) else (reward, None)
            samples.append(sample)
    return samples


@pytest.mark.parametrize(
    ("steps", "finished", "override", "key"),
    [
        ([[[0, 1]]] * 4, False, "train.seed=0", "raise generation.max_new_tokens"),
        ([[[0, 0], [0, 0]]] * 4, True, "train.seed=0", "every sample has the reward 0"),
        ([[[0, 0], [1, 1]]] * 4, True, "train.seed=0", "raise generation.temperature"),
        ([[[0], [1]]] * 4, True, "generation.samples_per_prompt=1", "raise generation.samples_per_prompt"),
        ([[[0, 0]], [[0, 1]]] * 2, True, "train.seed=0", None),
    ],
)
def test_a_run_that_cannot_learn_says_so_once_with_the_key(caplog, steps, finished, override, key):
    recipe = load_recipe({"model": {"name": "a/b"}}, [override])
    diagnosis = Diagnosis(recipe)
    for step, groups in enumerate(steps, start=1):
        samples = samples_of(groups, finished)
        diagnosis.observe(step, samples, with_advantages(to_batch(samples, 0), recipe))
    assert [message.startswith("At step 2,") and key in message for message in caplog.messages] == [True] * bool(key)


def test_failures_in_groups_that_dynamic_sampling_filtered_stop_the_run():
    recipe = load_recipe({"model": {"name": "a/b"}})
    with pytest.raises(RunError, match=r"6 of 8 samples could not be scored. The judge is down"):
        usable(samples_of([[0, 1]]), recipe, filtered=samples_of([["The judge is down"] * 2] * 3))


def test_the_groups_that_dynamic_sampling_adds_do_not_thin_out_a_steps_failures():
    recipe = load_recipe({"model": {"name": "a/b"}, "train": {"prompts_per_step": 2}})
    down = ["The judge is down"] * 2
    drawn = samples_of([down, down, [0, 1], [0, 1]])
    with pytest.raises(RunError, match=r"4 of 4 samples could not be scored. The judge is down"):
        usable(drawn[4:], recipe, filtered=drawn[:4])
    drawn = samples_of([[0, 1], down, [1, 1], [0, 1]])
    assert len(usable(drawn[:2] + drawn[6:], recipe, filtered=drawn[2:6])) == 4


ROW = {"group": 9, "prompt": "", "reward": 1, "finished": True, "prompt_ids": [5], "response_ids": [6, 7]}
ROW |= {"logprobs": [-1, -2], "versions": [5, 6]}
TURNS = {"episode": 0, "response_ids": [6, 8, 8, 7], "is_sampled": [True, False, False, True]}


@pytest.fixture
def saved(small_model, tmp_path):
    def saved(*rows):
        file = tmp_path / "step_000007.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        train = {"from_rollouts": str(file), "prompts_per_step": 1}
        return load_recipe({"model": {"name": str(small_model("llama"))}, "train": train})

    return saved


def test_saved_rollouts_keep_their_turns_branches_and_lags(saved):
    recipe = saved(ROW | TURNS, ROW | {"episode": 0, "branch": 1}, ROW | {"episode": 1, "reward": 0})
    batch = to_batch(SavedRollouts(recipe).take(2).samples, version=1)
    assert batch.tokens.tolist() == [5, 6, 8, 8, 7, 5, 6, 7, 5, 6, 7]
    assert batch.tokens[batch.is_response].tolist() == [6, 7] * 3
    assert (batch["lags"].tolist(), batch["generator_logprobs"].tolist()) == ([1, 0] * 3, [-1, -2] * 3)
    assert (batch["episodes"].tolist(), batch["rewards"].tolist()) == ([0, 0, 1], [1, 1, 0])
    assert len(SavedRollouts(saved(ROW, ROW)).take(1).samples) == 2  # as release 6633f5b wrote them


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"group": 0}, "line 2 .* has no 'response_ids'"),
        (ROW | {"logprobs": [0]}, "a log-prob"),
        ([], "line 2"),
        (ROW | {"prompt_ids": [10**6]}, "not among this model's"),
    ],
)
def test_a_line_that_is_no_rollout_is_named(saved, row, message):
    with pytest.raises(InputError, match=message):
        check_saved_rollouts(saved(ROW, row))
