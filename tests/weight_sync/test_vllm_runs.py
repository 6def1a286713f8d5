"""Whole runs on real vLLM. The updates are so large that an engine with old weights would fail them."""

import json

import pytest
import torch

import nemo_rl_mg
from nemo_rl_mg import Batch, load_recipe
from nemo_rl_mg.inference import pool
from nemo_rl_mg.inference.launch import start_worker
from nemo_rl_mg.kernels import token_logprobs
from tests.support import engines, offline, oracle, runs
from tests.support.layouts import BFLOAT16_LOGPROBS
from tests.support.models import SHORT_YARN
from tests.support.mtp import WithMtp

SAMPLING = "generation.temperature=0.8 generation.top_p=0.9 generation.top_k=50"
SHARED, DEDICATED = "cluster.devices_per_node=2", "cluster.devices_per_node=4 generation.dedicated_devices=2"
YARN_AND_WINDOW = json.dumps(
    {
        "rope_parameters": SHORT_YARN,
        "use_sliding_window": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention"] * 4,
    }
)
slow = pytest.mark.slow


def train(folder, model, settings, **options):
    steps = runs.train(runs.write_recipe(folder, model), "generation.backend=vllm", *settings.split(), **options)
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    assert_engine_moved(folder / "run", model, len(steps))
    return steps


def assert_engine_moved(run, model, last_step, rounding=1e-3):
    """The trainer would agree with the engine, too, if no update had changed a weight. So ask `transformers`."""
    generation = load_recipe(run / "recipe.yaml").generation
    sampling = {name: getattr(generation, name) for name in ("temperature", "top_k", "top_p")}
    initial = oracle.load(model)

    def gap_to_initial_weights(step):
        rows = runs.rollouts(run, step)
        batch = Batch.from_sequences([row["prompt_ids"] for row in rows], [row["response_ids"] for row in rows])
        hidden = oracle.outputs(initial.base_model, batch)
        wanted = token_logprobs(hidden, initial.lm_head.weight, batch.tokens[batch.is_response], **sampling).logprobs
        return (torch.tensor([value for row in rows for value in row["logprobs"]]) - wanted).abs().mean()

    assert gap_to_initial_weights(1) < rounding
    assert gap_to_initial_weights(last_step) > max(0.05, 2 * rounding)


def test_a_dedicated_engine_gets_each_update_by_broadcast_and_tries_no_other_address(small_model, tmp_path):
    prefix = [*offline.PREFIX, tmp_path / "attempts"] if offline.is_possible() else []
    train(
        tmp_path,
        small_model("nemotron_h"),
        f"{SHARED} generation.dedicated_devices=1 generation.temperature=0.6",
        prefix=prefix,
    )
    assert not prefix or (tmp_path / "attempts").read_text() == "0"


def start_forgetful_worker(*arguments):
    """On a CPU, sleep loses nothing. This one loses what a GPU's would."""
    worker = start_worker(*arguments)
    sleep = worker.engine.sleep

    def sleep_and_forget():
        sleep()
        for parameter in worker.engine.model.parameters():
            parameter.data.fill_(torch.nan)
        print("Forgot the weights", flush=True)

    worker.engine.sleep = sleep_and_forget
    return worker


def test_an_engine_that_shares_devices_never_generates_with_what_sleep_left(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "start_worker", start_forgetful_worker)
    recipe = runs.write_recipe(tmp_path, small_model("qwen3_moe"), algorithm={"loss": "loss.py:once_not_finite"})
    (tmp_path / "loss.py").write_text(
        "def once_not_finite(scores, batch):\n"
        "    return -batch['advantages'] * scores.logprobs * (float('nan') if 4 <= batch.groups[0] < 8 else 1)\n"
    )
    settings = (
        f"generation.backend=vllm {SHARED} parallel.tensor=2 parallel.expert=2 generation.offload=true {SAMPLING}"
    )
    steps = runs.steps_of(nemo_rl_mg.train(recipe, [*settings.split(), "validation.every=2", "train.steps=4"]))
    assert [row["train/skipped_updates"] for row in steps] == [0, 1, 0, 0]
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    assert steps[-1]["validation/reward"] > runs.read_metrics(tmp_path / "run")[0]["validation/reward"]
    # At the start, and after four steps and three validations.
    assert (tmp_path / "run/logs/generator-0.log").read_text().count("Forgot the weights") == 8
    assert_engine_moved(tmp_path / "run", small_model("qwen3_moe"), last_step=4)


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", f"{DEDICATED} parallel.pipeline=2 generation.tensor_parallel=2 {SAMPLING}"),
        ("qwen3_moe", f"{SHARED} parallel.context=2 generation.tensor_parallel=2 generation.expert_parallel=true"),
        ("qwen3_moe", f"{SHARED} parallel.expert=2 generation.data_parallel=2"),
        (
            "nemotron_h",
            f"{SHARED} parallel.pipeline=2 generation.tensor_parallel=2 {SAMPLING} generation.replay_kept_set=false",
        ),
        ("nemotron_h", f"{DEDICATED} parallel.tensor=2 generation.temperature=0.6"),
        ("llama", SAMPLING),
    ],
)
def test_the_trainer_and_the_engine_agree_in_different_layouts(small_model, tmp_path, family, settings):
    train(tmp_path, small_model(family), settings)


@slow
@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("glm4_moe_lite", engines.LATENT_HEADS, ""),
        ("kimi_k25", engines.LATENT_HEADS, ""),
    ],
)
def test_each_family_has_a_whole_run(small_model, tmp_path, family, changes, settings):
    train(tmp_path, small_model(family, **changes), settings)


@slow
def test_a_run_of_glm_trains_its_draft_layer_and_balances_its_routers(small_model, tmp_path):
    model = WithMtp(small_model, "glm4_moe", tmp_path / "model")
    settings = "model.train_mtp=true model.router_bias_update_rate=0.01 generation.verify_weight_sync=true"
    steps = train(tmp_path, model.folder, settings)
    assert steps[-1]["train/mtp_loss"] < steps[0]["train/mtp_loss"]
    first, last = (oracle.read_weights(folder) for folder in (model.folder, tmp_path / "run/hf"))
    for name in ("model.layers.4.eh_proj.weight", "model.layers.3.mlp.gate.e_score_correction_bias"):
        assert not first[name].equal(last[name])


@slow
def test_a_recipes_yarn_and_window_reach_the_trainer_and_the_engine_alike(small_model, tmp_path):
    recipe = runs.write_recipe(tmp_path, small_model("qwen3"))
    steps = runs.train(recipe, "generation.backend=vllm", f"model.config_overrides={YARN_AND_WINDOW}", "train.steps=1")
    assert steps[0]["train/token_mult_prob_error"] < 1.001
    assert oracle.load(tmp_path / "run/hf").config.rope_parameters["rope_type"] == "yarn"


@slow
@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gpt_oss", {"intermediate_size": 64}, f"{SHARED} generation.tensor_parallel=2"),
        ("qwen3_5", engines.DELTA_NET_HEADS, ""),
        ("qwen3_5_moe", engines.DELTA_NET_HEADS, ""),
    ],
)
def test_so_have_those_that_a_cpu_runs_only_in_bfloat16(small_model, tmp_path, family, changes, settings):
    model = small_model(family, dtype=torch.bfloat16, gain=0.2, **changes)
    recipe = runs.write_recipe(tmp_path, model)
    steps = runs.train(recipe, "generation.backend=vllm", "model.dtype=bfloat16", *settings.split())
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1 + BFLOAT16_LOGPROBS
    assert_engine_moved(tmp_path / "run", model, len(steps), rounding=BFLOAT16_LOGPROBS)


@slow
def test_smollm2_trains_on_gsm8k(shared, tmp_path):
    settings = [
        f"data.train={shared}/gsm8k/train.jsonl",
        "data.validation=null",
        "data.system_prompt=null",
        "data.max_prompt_tokens=256",
    ]
    settings += ["generation.backend=vllm", "generation.max_new_tokens=48", "train.steps=3", f"output.dir={tmp_path}"]
    runs.command("train", "quickstart", *settings)
    steps = runs.steps_of(tmp_path)
    assert max(row["train/token_mult_prob_error"] for row in steps) < 1.001
    assert any(row["train/grad_norm"] > 0 for row in steps[:-1])


@pytest.mark.gpu(2)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "nemotron_h", "nemotron_h_moe"])
@pytest.mark.parametrize(
    "settings",
    [
        "parallel.tensor=2",
        "parallel.pipeline=2 generation.tensor_parallel=2",
        "generation.dedicated_devices=1 train.max_staleness=1",
    ],
)
def test_a_run_on_gpus_learns_and_resumes(small_model, tmp_path, family, settings):
    recipe = runs.write_recipe(
        tmp_path, small_model(family, hidden_size=256, head_dim=64), cluster={"device": "cuda", "devices_per_node": 2}
    )
    runs.train(recipe, *settings.split(), "optimizer.lr=1e-3")
    steps = runs.train(recipe, *settings.split(), "optimizer.lr=1e-3", "train.steps=12")
    assert steps[-1]["train/reward"] > steps[0]["train/reward"] + 0.2
    assert all(row["train/token_mult_prob_error"] < 1.1 for row in steps if not row["train/staleness_max"])
