"""Generation that goes on while the trainer works, on two replicas, in episodes of several turns."""

import json

import pytest

from tests.support import runs

PLUGINS = """
import asyncio, random
from nemo_rl_mg import Feedback

class Slow:
    def reset(self, row, messages):
        self.turns = 0
    async def step(self, reply):
        self.turns += 1
        await asyncio.sleep(random.random())
        return Feedback([{"role": "user", "content": "More"}] * (self.turns < 2))

steps = []
def corrupting(batch):
    steps.append(None)
    sequences = {6: 0.2, 7: 0.7}.get(len(steps), 0) * len(batch)
    if sequences:
        batch["generator_logprobs"][batch.sequence_of_token < sequences] -= 9
        batch["lags"][batch.sequence_of_token < sequences] = 0
    return batch["rewards"] - batch["rewards"].mean()
"""


@pytest.fixture(scope="module")
def done(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("asynchronous")
    (folder / "plugins.py").write_text(PLUGINS)
    sections = {
        "cluster": {"devices_per_node": 3},
        "generation": {"dedicated_devices": 2, "max_new_tokens": 60, "samples_per_prompt": 5},
        "environment": {"name": "plugins.py:Slow"},
        "algorithm": {"advantage": "plugins.py:corrupting"},
        "optimizer": {"lr": 1e-4},
        "train": {"max_staleness": 1, "steps": 9},
        "validation": {"samples_per_prompt": 3, "temperature": 1.0, "pass_reward": 0.3},
    }
    recipe = runs.write_recipe(folder, small_model("qwen3", eos_token_id=(2, *range(3, 13))), rows=1, **sections)
    (folder / "validation.jsonl").write_text(
        "".join(json.dumps({"prompt": "Hi", "data_source": s}) + "\n" for s in "aab")
    )
    return folder / "run", runs.command("train", recipe, status=1)


def test_no_token_is_older_than_the_limit_and_each_has_its_version(done):
    lags = {step - 1 - v for step in range(1, 7) for row in runs.rollouts(done[0], step) for v in row["versions"]}
    assert lags == {0, 1}
    assert max(row["train/staleness_max"] for row in runs.steps_of(done[0])) == 1


def test_only_the_policys_tokens_have_logprobs_and_they_are_the_trainers(done):
    rows = [row for row in runs.rollouts(done[0], 1) if "is_sampled" in row]
    assert rows and all(sum(row["is_sampled"]) == len(row["logprobs"]) < len(row["response_ids"]) for row in rows)
    assert runs.steps_of(done[0])[0]["train/token_mult_prob_error"] < 1.001


def test_one_prompt_makes_separate_groups_whose_samples_never_repeat(done):
    rows = [row for step in range(1, 7) for row in runs.rollouts(done[0], step)]
    long = [tuple(row["response_ids"]) for row in rows if len(row["response_ids"]) > 25]
    assert len({row["group"] for row in rows}) == 24
    assert len(set(long)) == len(long) > 20


def test_outliers_are_counted_and_too_many_stop_the_run(done):
    assert [row["train/outlier_share"] for row in runs.steps_of(done[0])] == [0, 0, 0, 0, 0, 0.2]
    assert "At step 7, the trainer and the generator disagree on 70%" in done[1].stderr


def test_validation_reports_each_source(done):
    first = runs.read_metrics(done[0])[0]
    for name in ("mean@3", "pass@3"):
        assert first[f"validation/{name}"] == pytest.approx(
            (2 * first[f"validation/a/{name}"] + first[f"validation/b/{name}"]) / 3
        )


@pytest.mark.slow
@pytest.mark.parametrize("simulated_gpus", [0, 1])
def test_colocated_engines_carry_unfinished_samples_into_the_next_step(small_model, tmp_path, simulated_gpus):
    generation = {"backend": "vllm", "max_new_tokens": 40, "samples_per_prompt": 4, "speculation": "lookup"}
    generation["vllm"] = {"max_num_seqs": 6}  # so that requests wait in the driver too
    sections = {"train": {"max_staleness": 1, "steps": 4, "prompts_per_step": 2}, "optimizer": {"lr": 1e-5}}
    sections["cluster"] = {"device": "cuda" if simulated_gpus else "cpu"}
    model = small_model("qwen3_moe", eos_token_id=(2, 3, 4, 5))
    recipe = runs.write_recipe(tmp_path, model, generation=generation, data={"validation": None}, **sections)
    steps = runs.train(recipe, "model.dtype=float32", "model.layer_spec=portable", simulated_gpus=simulated_gpus)
    versions = [set(row["versions"]) for step in (2, 3, 4) for row in runs.rollouts(tmp_path / "run", step)]
    assert any(len(of_sample) == 2 for of_sample in versions)
    assert [step["train/samples"] for step in steps] == [8] * 4
    assert max(step["train/staleness_max"] for step in steps) == 1
    assert max(step["train/token_mult_prob_error"] for step in steps) < 1.01
    assert min(step["train/tokens_per_decode_step"] for step in steps) >= 1
