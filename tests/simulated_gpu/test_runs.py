"""Whole runs and rehearsals on simulated GPUs, in bfloat16, with vLLM on its CPU back end."""

import pytest

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.trainer.directory import read_metrics
from tests.support import runs
from tests.support.bundled import GPU_RECIPES, stand_ins

SLOW = pytest.mark.slow
HYBRID, MOE = "grpo-small-hybrid-cpu", "grpo-small-moe-cpu"
WITHOUT_VLLM = "generation.backend=transformers"  # where it would only take time


def train(recipe, folder, *overrides):
    # Small buckets, since a simulated handle copies its whole bucket into shared memory.
    overrides = ["cluster.device=cuda", "generation.bucket_mib=4", f"output.dir={folder}", *overrides]
    gpus = load_recipe(recipe, overrides).devices
    output = runs.command("train", recipe, *overrides, simulated_gpus=gpus, timeout=3600).stdout
    assert "× cuda, bfloat16" in output
    return output


def rehearse(folder, *arguments, **options):
    return runs.command("rehearse", *arguments, "--device", "simulated", cwd=folder, **options)


def test_a_rehearsal_takes_transformer_engine_and_a_colocated_vllm_through_a_resume(tmp_path):
    output = rehearse(tmp_path, HYBRID, "generation.top_k=6", "algorithm.kl_coef=0.01").stdout
    assert "transformer_engine layers in bfloat16, with vllm" in output
    assert "pass  log-probs" in output and "tokens, at the edge of their top-k or top-p set" in output


def test_the_portable_layers_broadcast_to_a_dedicated_vllm(tmp_path):
    settings = ["cluster.devices_per_node=3", "generation.dedicated_devices=1", "model.layer_spec=portable"]
    train(MOE, tmp_path, *settings, "train.steps=3", "train.prompts_per_step=4", "optimizer.schedule=constant")
    steps = runs.steps_of(tmp_path)
    assert len(steps) == 3 and all(row["train/token_mult_prob_error"] < 1.05 for row in steps)


@SLOW
def test_a_critic_is_on_the_device_only_while_it_works(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    settings = [WITHOUT_VLLM, "train.steps=2", "algorithm.critic_warmup_steps=0", "train.prompts_per_step=4"]
    arguments = ["ppo-small-hybrid-cpu", "cluster.device=cuda", f"output.dir={tmp_path / 'run'}", *settings]
    result = runs.command(*arguments, simulated_gpus=1, program=tmp_path / "spy.py")
    calls = [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("call ")]
    on_host = {"trainer-0": [], "critic-0": []}
    for worker, method, *parts in calls:
        if method == "offload":
            on_host[worker] = sorted(parts)
        elif worker == "trainer-0":
            assert on_host["critic-0"] == ["optimizer", "weights"], method
        else:
            assert on_host["critic-0"] == (["optimizer"] if method == "values" else []), method
    assert calls.count(["trainer-0", "update"]) == 2 and ["critic-0", "start_save"] in calls


SPY = """
import sys
from nemo_rl_mg import train
from nemo_rl_mg.distributed.workers import WorkerGroup

class Spy:
    def __init__(self, name, method=None):
        self.name, self.method = name, method
    def __getattr__(self, method):
        return Spy(self.name, method)
    def __call__(self, *arguments):
        if self.method in ("offload", "update", "scores", "values", "start_save"):
            print("call", self.name, self.method, *(arguments if self.method == "offload" else []))
        return self

def submit(self, method, real=WorkerGroup.submit):
    if not self.processes[0].name.startswith("generator"):
        method(Spy(self.processes[0].name))
    return real(self, method)

def submit_each(self, method, arguments, real=WorkerGroup.submit_each):
    if not self.processes[0].name.startswith("generator"):
        method(Spy(self.processes[0].name), [])
    return real(self, method, arguments)

WorkerGroup.submit, WorkerGroup.submit_each = submit, submit_each
train(sys.argv[1], sys.argv[2:])
"""
MISTAKES = """\
import torch

def loss(scores, batch):
    weights = torch.ones(len(scores.logprobs))
    return -scores.logprobs * weights

def advantage(batch):
    baseline = torch.zeros(len(batch), device="cuda")
    return batch["rewards"] - baseline
"""


@pytest.mark.parametrize(("key", "line"), [("loss", 4), pytest.param("advantage", 8, marks=SLOW)])
def test_a_rehearsal_names_the_line_of_a_users_tensor_on_the_wrong_device(tmp_path, key, line):
    (tmp_path / "mine.py").write_text(MISTAKES)
    result = rehearse(tmp_path, HYBRID, WITHOUT_VLLM, f"algorithm.{key}=mine.py:{key}", status=1)
    (failure,) = [row for row in result.stdout.splitlines() if row.startswith("FAIL")]
    assert f"mine.py, line {line}." in failure and f"mine.py, line {line + 1}," in failure
    assert "Traceback" not in result.stderr


@SLOW
def test_a_rehearsal_names_the_first_layer_at_which_trainer_and_generator_part(tmp_path):
    result = rehearse(tmp_path, HYBRID, "model.megatron.softmax_scale=8.0", status=1)
    assert "first part at layer 2 of 4 (attention)" in result.stderr
    assert "The trainer is further from transformers" in result.stderr
    assert "the likely cause is model.megatron.softmax_scale" in result.stderr


@SLOW
def test_a_rehearsal_on_gpus_blames_an_option_of_the_generator(tmp_path):
    """`--device cuda`, which takes these GPUs for real ones."""
    mistake = "generation.vllm.hf_overrides={rms_norm_eps: 0.1}"
    settings = ["generation.backend=vllm", "parallel.tensor=2", "generation.tensor_parallel=2", mistake]
    result = runs.command("rehearse", MOE, *settings, "--device", "cuda", cwd=tmp_path, simulated_gpus=2, status=1)
    assert "first part at layer 1 of 4 (attention and experts)" in result.stderr
    assert (
        "The generator is further from transformers, so the likely cause is generation.vllm.hf_overrides"
        in result.stderr
    )


@SLOW
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_bundled_gpu_recipe_rehearses(tmp_path, name):
    output = rehearse(tmp_path, name, *stand_ins(name, tmp_path), timeout=3600).stdout
    print(output)
    assert "pass  log-probs" in output and "A simulated GPU can't check" in output


@SLOW
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("recipe", "layer_spec", "dedicated"),
    [(MOE, "transformer_engine", 0), (MOE, "portable", 1), (HYBRID, "portable", 0), (HYBRID, "transformer_engine", 1)],
)
def test_a_bundled_small_recipe_learns_to_its_end_through_a_resume(tmp_path, recipe, layer_spec, dedicated):
    bundled = load_recipe(recipe)
    settings = [f"cluster.devices_per_node={bundled.devices + dedicated}", f"generation.dedicated_devices={dedicated}"]
    train(recipe, tmp_path, *settings, f"model.layer_spec={layer_spec}", "train.steps=2")
    assert "Going on from" in train(recipe, tmp_path, *settings, f"model.layer_spec={layer_spec}")
    steps = runs.steps_of(tmp_path)
    error, reward = max(row["train/token_mult_prob_error"] for row in steps), steps[-1]["validation/reward"]
    print(f"error {error}, held-out reward {read_metrics(tmp_path)[0]['validation/reward']} to {reward}")
    assert len(steps) == bundled.train.steps and error < 1.05 and reward > 0.6


@SLOW
@pytest.mark.timeout(3600)
def test_smollm2_takes_two_steps_on_gsm8k(shared, tmp_path):
    data = [f"data.train={shared}/gsm8k/train.jsonl", "data.validation=null", "data.system_prompt=null"]
    sizes = ["data.max_prompt_tokens=256", "generation.max_new_tokens=24", "train.prompts_per_step=2", "train.steps=2"]
    train("quickstart", tmp_path, *data, *sizes, "algorithm.entropy_coef=0.01")  # so that the weights move
    steps = runs.steps_of(tmp_path)
    print([row["train/token_mult_prob_error"] for row in steps])
    assert len(steps) == 2 and all(row["train/token_mult_prob_error"] < 1.05 for row in steps)
    assert steps[0]["train/grad_norm"] > 0
