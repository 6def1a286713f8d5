import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_rl_mg.commands.convert import convert
from nemo_rl_mg.commands.convert.tables import load_table
from nemo_rl_mg.commands.convert.values import flatten, nest
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.models.generator_layout import check_generator_layout
from nemo_rl_mg.models.layout import check_layout

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
VERL = f"algorithm.adv_estimator=grpo\ndata.train_files=a.parquet\nactor_rollout_ref.model.path=a/b\n{ROLLOUT}.n=4\n"
NEMO = "policy: {model_name: a/b}\ndata: {train: {data_path: a.jsonl}}\n"
MEGATRON = "policy.megatron_cfg"
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
ON_MEGATRON = """
policy.dtensor_cfg.enabled: false
policy.optimizer: null
policy.megatron_cfg.enabled: true
cluster.gpus_per_node: 8
"""
NANO = """
grpo.max_num_steps: 30
policy.model_name: nvidia/NVIDIA-Nemotron-Nano-12B-v2
policy.generation.vllm_kwargs: {mamba_ssm_cache_dtype: float32, max_num_seqs: 512}
"""
SMALL = "grpo.max_num_steps: 500\npolicy.model_name: meta-llama/Llama-3.2-1B-Instruct\n"
NEMO_DEFAULTS = """
train: {prompts_per_step: 32, updates_per_step: 1, seed: 42}
generation: {samples_per_prompt: 16, max_new_tokens: 512}
optimizer: {lr: 5.0e-6, weight_decay: 0.01, warmup_steps: 13, warmup_start_lr: 5.0e-7, schedule: constant}
data: {train: nvidia/OpenMathInstruct-2@train_1M}
cluster: {device: cuda, devices_per_node: 8}
algorithm:
  {leave_one_out: true, importance: none, outlier_error: null, dual_clip: null, kl_coef: 0.01, kl_estimator: k3,
   kl_gradient: score_function, kl_input_clamp: 20, kl_output_clamp: 10, aggregation: token_mean}
"""
# The model's shape, the recipe's settings, and ours.
REFERENCE = {
    "nano-1n8g": (
        "nemotron-nano-12b-v2",
        ON_MEGATRON + NANO + "policy.megatron_cfg: {tensor_model_parallel_size: 8, bias_activation_fusion: false}",
        "{parallel.tensor: 8, train.steps: 30, generation.vllm: {mamba_ssm_cache_dtype: float32, max_num_seqs: 512}}",
    ),
    "nano-2n8g": (
        "nemotron-nano-12b-v2",
        NANO
        + """
cluster: {gpus_per_node: 8, num_nodes: 2}
policy.dtensor_cfg: {cpu_offload: true, activation_checkpointing: true}
policy.scheduler:
  - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, total_iters: 13}}
  - {name: torch.optim.lr_scheduler.ConstantLR, kwargs: {factor: 1.0}}
  - milestones: [13]
""",
        "{cluster.nodes: 2, optimizer.on_host: true, model.recompute_activations: true}",
    ),
    "llama-sampling": (
        None,
        ON_MEGATRON
        + SMALL
        + "policy.megatron_cfg.tensor_model_parallel_size: 2\n"
        + "policy.generation: {temperature: 0.8, top_p: 0.9, top_k: 50}",
        "{parallel.tensor: 2, train.steps: 500, generation: {temperature: 0.8, top_p: 0.9, top_k: 50}}",
    ),
    "llama-temp0.6": (
        None,
        ON_MEGATRON + SMALL + "policy.generation.temperature: 0.6",
        "{parallel.tensor: 1, generation: {temperature: 0.6, top_k: null}}",
    ),
    "qwen3-8n8g": (
        "qwen3-30b-a3b",
        ON_MEGATRON
        + """
cluster.num_nodes: 8
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 32}
policy: {model_name: Qwen/Qwen3-30B-A3B, max_total_sequence_length: 4096}
policy.megatron_cfg: {tensor_model_parallel_size: 4, pipeline_model_parallel_size: 4, expert_model_parallel_size: 4}
policy.megatron_cfg.optimizer.lr: 3.0e-7
policy.megatron_cfg.scheduler: {lr_warmup_iters: 50, lr_warmup_init: 3.0e-8}
policy.generation: {vllm_cfg.tensor_parallel_size: 4, vllm_kwargs.moe_backend: triton}
""",
        """
parallel: {tensor: 4, pipeline: 4, expert: 4}
model: {freeze_router: true, router_dtype: float64}
train: {prompts_per_step: 64, updates_per_step: 4, steps: 14843}
generation: {samples_per_prompt: 32, max_new_tokens: 4096, tensor_parallel: 4, vllm.moe_backend: triton}
optimizer: {lr: 3.0e-7, warmup_steps: 50, warmup_start_lr: 3.0e-8}
""",
    ),
}


@pytest.fixture
def converted(tmp_path):
    def run(text, *overrides):
        (tmp_path / "source").write_text(text)
        return convert(tmp_path / "source", overrides)

    return run


@pytest.fixture
def nemo_keys(shared, tmp_path):
    keys = json.loads((shared / "reference/nemo-rl-keys.json").read_text())
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(nest(keys["defaults"])))
    return keys


def flat(text):
    return flatten(yaml.safe_load(text))


def assert_has(text, expected):
    values = flatten(load_recipe(yaml.safe_load(text)).model_dump())
    assert {key: values[key] for key in expected} == expected


def assert_layout_is_valid(text, folder):
    recipe = load_recipe(yaml.safe_load(text), [f"model.name={folder}"])
    check_layout(recipe, shape_of(recipe))
    check_generator_layout(recipe, shape_of(recipe))


def test_verls_script_and_its_overrides_give_the_same_recipe(shared, caplog):
    text = convert(shared / "reference/verl-qwen3-30b.sh")
    assert text == convert(shared / "reference/verl-qwen3-30b.txt")
    assert "torch_npu" in caplog.text and "default_local_dir" in text and "fully_sharded: true" in text
    expected = """
    data: {train: dapo-math-17k.parquet, validation: aime-2024.parquet, max_prompt_tokens: 2048, long_prompts: refuse}
    generation: {samples_per_prompt: 4, max_new_tokens: 8192, data_parallel: 8, expert_parallel: true}
    generation.vllm: {max_num_seqs: 128, mm_processor_cache_gb: 0}
    algorithm: {kl_coef: 0.001, kl_output_clamp: 10, dual_clip: 3, importance: none, outlier_error: null}
    optimizer: {lr: 1.0e-6, weight_decay: 0.01, on_host: true, schedule: cosine}
    train: {steps: 100, prompts_per_step: 16, updates_per_step: 2}
    cluster: {device: cuda, devices_per_node: 8}
    """
    assert_has(text, flat(expected))
    assert "optimizer.lr" not in flat(text)
    assert_layout_is_valid(text, shared / "model-shapes/qwen3-30b-a3b")


@pytest.mark.parametrize("name", REFERENCE)
def test_a_reference_recipe_converts_to_its_values_and_a_valid_layout(name, nemo_keys, converted, shared, tmp_path):
    shape, theirs, ours = REFERENCE[name]
    text = converted(yaml.safe_dump({"defaults": "base.yaml"} | nest(flat(theirs))))
    assert_has(text, flat(NEMO_DEFAULTS) | flat(ours))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert_layout_is_valid(text, shared / "model-shapes" / shape if shape else tmp_path)


@pytest.mark.parametrize("on_megatron", [False, True])
def test_every_key_that_nemo_rls_recipes_set_is_known(on_megatron, nemo_keys, converted):
    switches = [key for key in nemo_keys["defaults"] if key.endswith(".enabled") and not key.startswith(MEGATRON)]
    switches += [f"{MEGATRON}.peft.enabled", f"{MEGATRON}.fp8_cfg.enabled"]
    added = nemo_keys["recipes_that_set_the_key"].keys() - nemo_keys["defaults"].keys()
    leaves = [
        key for key in added if not any(other.startswith(f"{key}.") for other in [*added, *nemo_keys["defaults"]])
    ]
    overrides = [*(f"{key}=true" for key in switches), *(f"{key}=1" for key in leaves)]
    with pytest.raises(InputError, match="settings don't convert") as refusal:
        converted("defaults: base.yaml", f"{MEGATRON}.enabled={on_megatron}", *overrides)
    assert "not a known key" not in str(refusal.value)


def test_recipes_inherit_and_interpolate_as_in_nemo_rl(converted, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.yaml").write_text(NEMO + "grpo: {seed: 1, max_num_steps: 7}\nloss_fn: {ratio_clip_c: 3}")
    (tmp_path / "in/b.yaml").write_text("defaults: a.yaml\ngrpo: {seed: 2}")
    source = """
defaults: [in/a.yaml, in/b.yaml]
loss_fn: {_override_: true, ratio_clip_min: 1e-1, ratio_clip_max: '${mul:${.ratio_clip_min}, 4}'}
cluster: {num_nodes: '${div:${add:${grpo.max_num_steps},1},${max:2,5}}'}
logger: {wandb_enabled: true, wandb: {project: 'p-${grpo.seed}', name: '${oc.env:HOME}'}}
"""
    text = converted(source, "grpo.max_num_steps=9")
    assert_has(text, flat("{train.seed: 2, cluster.nodes: 2, algorithm: {clip_high: 0.4, dual_clip: null}}"))
    assert yaml.safe_load(text)["tracking"] == {"wandb": {"project": "p-2"}}


def test_nemo_rls_prompt_file_is_found_above_the_recipe(converted, tmp_path):
    (tmp_path / "ask.txt").write_text("In \\boxed{{}}: {}\n")
    assert_has(
        converted(NEMO, "data.default.prompt_file=ask.txt"), {"data.prompt_template": "In \\boxed{}: {prompt}\n"}
    )
    assert "in other words" in converted(NEMO, "data.default.prompt_file=examples/prompts/cot.txt")


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        (
            NEMO,
            "grpo.reward_shaping={enabled:true,max_response_length:576} grpo.use_dynamic_sampling=true",
            "algorithm: {overlong_share: 0.125, overlong_penalty: 0.5, dynamic_sampling: true}",
        ),
        (NEMO, "grpo.reward_scaling={enabled:true,target_min:-1}", "validation.pass_reward: 2"),
        (
            NEMO,
            "loss_fn={use_importance_sampling_correction:true,token_level_loss:false}",
            "algorithm: {importance: truncate, importance_max: null, aggregation: sequence_mean}",
        ),
        (
            NEMO,
            "cluster.num_nodes=2 policy.generation.colocated.enabled=false grpo.async_grpo.enabled=true",
            "{generation.dedicated_devices: 1, train.max_staleness: 1}",
        ),
        (
            NEMO,
            "data.train=[{dataset_name:DAPOMath17K},{dataset_name:DeepScaler}] data.validation.dataset_name=AIME2024",
            "{data.validation: HuggingFaceH4/aime_2024@train, validation.temperature: 1}",
        ),
        (VERL, "algorithm.adv_estimator=rloo", "algorithm: {leave_one_out: true, divide_by_std: false}"),
        (VERL, "algorithm.use_kl_in_reward=True", "algorithm: {kl_in: reward, kl_estimator: k1, kl_coef: 0.001}"),
        (VERL, f"{ACTOR}.policy_loss.loss_mode=gspo", "algorithm: {ratio: sequence, dual_clip: null}"),
        (VERL, "algorithm.rollout_correction.rollout_is=token", "algorithm: {importance: truncate, importance_max: 2}"),
        (VERL, "custom_reward_function.path=mine.py", "reward: mine.py:compute_score"),
        (VERL, "reward_model.overlong_buffer={enable:True,len:128,penalty_factor:1}", "algorithm.overlong_share: 0.25"),
        (
            VERL,
            f"trainer.total_training_steps=50 {ACTOR}.optim={{lr_warmup_steps_ratio:0.1,warmup_style:cosine}}",
            "{optimizer: {warmup_steps: 5, schedule: cosine}, train.updates_per_step: 4}",
        ),
        (
            VERL + "--config-name ppo_megatron_trainer.yaml",
            f"{ACTOR}.megatron={{tensor_model_parallel_size:2,expert_model_parallel_size:4}}",
            "{parallel: {tensor: 2, expert: 4, expert_tensor: 2}, model.recompute_activations: false}",
        ),
    ],
)
def test_the_sources_behaviour_is_written_out(source, overrides, expected, converted):
    assert_has(converted(source, *overrides.split()), flat(expected))


def test_all_refusals_come_in_one_error_and_overrides_get_past_them(converted):
    source = (
        f"{VERL}algorithm.adv_estimator=remax\n{ACTOR}.ppo_epochs=2\nactor_rollout_ref.model.lora.dropout=0.1\n"
        f"data.train_batchsize=4\n{ROLLOUT}.top_p=2\n+{ROLLOUT}.engine_kwargs.vllm.max_num_seq=1\ntrainer.nnodes=$NODES"
    )
    with pytest.raises(InputError) as refusal:
        converted(source)
    lines = str(refusal.value).splitlines()[1:]
    ends = ["as grpo or", "as 1.", "as 0.", "data.train_batch_size?", "not 2.", "max_num_seqs?", "Give its value."]
    assert len(lines) == len(ends) and all(any(end in line for line in lines) for end in ends)
    assert converted(f"{VERL}{ACTOR}.ppo_epochs=2", f"{ACTOR}.ppo_epochs=1")


def test_an_unknown_key_is_let_through_only_where_it_cannot_affect_training(converted):
    assert "policy.megatron_cfg: *" in converted(NEMO, f"{MEGATRON}.new=1", "logger.new=1")
    with pytest.raises(InputError, match=r"megatron_cfg\.new: this is not a known key"):
        converted(NEMO, f"{MEGATRON}.new=1", f"{MEGATRON}.enabled=true")


def test_a_script_is_never_run(converted, tmp_path):
    arguments = " ".join(VERL.split())
    source = (
        f"touch {tmp_path}/a\npython3 -m verl.trainer.main_ppo {arguments} trainer.project_name=$(touch {tmp_path}/b)"
    )
    assert converted(source) and [file.name for file in tmp_path.iterdir()] == ["source"]


def test_a_users_text_stays_text(converted):
    logger = {"a\nreward: x\x85b: 1\u2028c: 2\x1b": 1}
    text = converted(NEMO + yaml.safe_dump({"logger": logger}), "policy.model_name=a: \\${oc.env:HOME} #b")
    assert yaml.safe_load(text).keys() == yaml.safe_load(converted(NEMO)).keys()
    assert_has(text, {"model.name": "a: ${oc.env:HOME} #b"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_converts_the_same(encoding, converted, tmp_path):
    (tmp_path / "saved").write_text(VERL, encoding, newline="\r\n")
    assert convert(tmp_path / "saved") == converted(VERL)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "neither a NeMo-RL recipe"),
        ("a: [", "not valid YAML"),
        ("a: " + "[" * 2000, "nests too deeply"),
        ("a: &a [*a, *a]", "more than"),
        ("a0: &0 {a: 1}\n" + "".join(f"a{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(40)), "keys?"),
        ("defaults: source", "circle"),
        ("defaults: gone.yaml", "gone.yaml: it can't be read"),
        ("a: ${b}\nb: ${a}", "circle"),
        ("a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40)), "too large"),
        (NEMO + "grpo: {seed: '${oc.env:HOME}'}", "grpo.seed: it depends on"),
        (NEMO + "grpo: {num_prompts_per_step: 5}", "train_global_batch_size.*as 80"),
        ("f() { f; }; f", "nests too deeply"),
        (VERL + "data.val_files=[a,", "not a valid list"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_gets_a_message(source, message, converted):
    with pytest.raises(InputError, match=message):
        converted(source)


@pytest.mark.parametrize(("source", "table"), [(NEMO, "nemo_rl.yaml"), (VERL, "verl.yaml")], ids=["nemo", "verl"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_values_of_the_wrong_kind_never_give_a_traceback(source, table, converted, data):
    keys = st.sampled_from(sorted(load_table(table).defaults))
    values = st.sampled_from(["null", "true", "0", "-1", "0.5", "1e999", "x", "", "[]", "[[1]]", "{a:1}", "${a}"])
    with suppress(InputError):
        converted(source, *map("=".join, data.draw(st.lists(st.tuples(keys, values), min_size=10, max_size=30))))
