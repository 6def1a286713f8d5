"""LoRA, FP8, SFT, PPO and distillation convert, with a layout that `plan` takes."""

import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_rl_mg.commands.convert import convert
from nemo_rl_mg.commands.convert.values import flatten
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.recipe import resolve
from tests.commands.test_convert import ACTOR, LLAMA, MEGATRON, NEMO, ROLLOUT, VERL, assert_has, flat

MODEL = "actor_rollout_ref.model"
OVERRIDES = f"{ACTOR}.megatron.override_transformer_config"
ENGINE = "policy.generation.vllm_cfg"
VERL_MEGATRON = VERL + "model_engine=megatron\n"
NEMO_MEGATRON = "policy: {model_name: a/b, megatron_cfg: {enabled: true}}\ndata: {train: {data_path: a.jsonl}}\n"
NEMO_PPO = NEMO + "ppo: {seed: 1}\nvalue_loss_fn: {scale: 0.5, cliprange: 0.3}\n"
NEMO_DISTILLATION = (
    NEMO + "distillation: {topk_logits_k: 16}\nloss_fn: {kl_type: forward}\nteacher: {model_name: c/d}\n"
)
NEMO_SFT = NEMO + "sft: {max_num_steps: 60, val_batches: 8}\n"
VERL_DISTILLATION = f"""{VERL}{ROLLOUT}.n=1
distillation.enabled=True
distillation.teacher_models.teacher_model.model_path=c/d
distillation.distillation_loss={{loss_mode:k1,topk:64,use_task_rewards:False,use_policy_gradient:True}}
"""
VERL_SFT = """
if [ "$#" -lt 2 ]; then exit 1; fi
gpus=$1; out=$2; shift 2
torchrun --nnodes 2 --nproc_per_node=$gpus -m verl.trainer.sft_trainer data.train_files=$PWD/a.parquet \\
    model.path=a/b engine=megatron optim=megatron engine.tensor_model_parallel_size=2 \\
    trainer.default_local_dir=$out "$@"
"""


@pytest.fixture
def converted(tmp_path):
    def run(text, words=""):
        (tmp_path / "source").write_text(text)
        return convert(tmp_path / "source", words.split())

    return run


def planned(text, folder):
    """The policy's recipe, once every role's has passed `plan`'s checks with the model in `folder`."""
    values = yaml.safe_load(text)
    for section in (values, values.get("critic", {}), values.get("teacher", {})):
        if "name" in section.get("model", {}):
            section["model"]["name"] = str(folder)
    recipe = resolve(load_recipe(values), here=False)
    for role in recipe.roles[1:]:
        resolve(recipe_of(role, recipe), here=False)
    return recipe


CONVERTED = {
    "verl-lora": (
        VERL,
        f"{MODEL}.lora_rank=32",
        "model.lora: {rank: 32, alpha: 16, targets: [attention, mlp, experts, mamba]}",
    ),
    "verl-megatron-lora": (
        VERL_MEGATRON,
        f"{MODEL}.lora={{rank:4,target_modules:[linear_qkv,linear_proj]}}",
        "model.lora: {rank: 4, alpha: 32, targets: [attention]}",
    ),
    "nemo-lora": (
        NEMO,
        "policy.automodel_cfg.lora_cfg={enabled:true,dim:16,exclude_modules:['*out_proj*']}",
        "model.lora: {rank: 16, alpha: 32}",
    ),
    "verl-fp8": (
        VERL_MEGATRON,
        f"{OVERRIDES}={{fp8:hybrid,fp8_recipe:blockwise,fp8_param:true}} {ROLLOUT}.quantization=fp8",
        "{model.megatron: {fp8: hybrid, fp8_recipe: blockwise}, generation.vllm.quantization: fp8_per_block}",
    ),
    "nemo-fp8": (
        NEMO_MEGATRON,
        f"{MEGATRON}.fp8_cfg.enabled=true {ENGINE}.precision=fp8",
        "{model.megatron: {fp8: e4m3, fp8_recipe: blockwise}, generation.vllm.quantization: fp8_per_block}",
    ),
    "verl-mtp": (
        VERL_MEGATRON,
        f"{MODEL}.mtp={{enable:True,enable_train:True,enable_rollout:True,detach_encoder:True}}",
        "{model.train_mtp: true, generation: {speculation: mtp, max_draft_tokens: 1}}",
    ),
    "nemo-mtp": (
        NEMO_MEGATRON,
        f"{MEGATRON}={{mtp_num_layers:2,mtp_loss_scaling_factor:0.3,mtp_detach_heads:true}} "
        "policy.generation.vllm_kwargs.speculative_config={method:mtp,num_speculative_tokens:3}",
        "{model.train_mtp: true, generation: {speculation: mtp, max_draft_tokens: 3}}",
    ),
    "verl-no-balancing": (
        VERL_MEGATRON,
        f"{OVERRIDES}={{moe_aux_loss_coeff:0.01,moe_router_load_balancing_type:none}}",
        "model.router_aux_loss_coef: 0",
    ),
    "verl-config": (
        VERL,
        f"+{MODEL}.override_config.model_config.max_position_embeddings=9000 data.shuffle=False",
        "{model.config_overrides.max_position_embeddings: 9000, data.shuffle: false}",
    ),
    "verl-ppo": (
        VERL,
        f"algorithm.adv_estimator=gae {ROLLOUT}.n=1 trainer.critic_warmup=5 {ACTOR}.use_kl_loss=True",
        """
        algorithm: {name: ppo, gae_lambda: 1, value_clip: 0.5, critic_warmup_steps: 4, kl_in: loss, kl_estimator: k3}
        critic.optimizer.lr: 1.0e-5
        """,
    ),
    "nemo-ppo": (
        NEMO_PPO,
        "ppo.adv_estimator={gae_lambda_policy:1,gae_lambda_value:1} ppo.policy_training_start_step=3",
        """
        algorithm: {name: ppo, gae_lambda: 1, value_clip: 0.3, critic_warmup_steps: 3, kl_in: loss, kl_estimator: k3}
        critic.optimizer.max_grad_norm: 2
        """,
    ),
    "verl-distillation": (
        VERL_DISTILLATION,
        "",
        """
        algorithm: {name: distill, distill_kl: reverse, distill_top_k: 64}
        teacher: {model.name: c/d, parallel.tensor: 2}
        reward: math
        """,
    ),
    "nemo-distillation": (
        NEMO_DISTILLATION,
        "cluster.gpus_per_node=4 teacher.automodel_cfg.tensor_parallel_size=4",
        """
        algorithm: {name: distill, distill_kl: forward, distill_top_k: 16, kl_coef: 0}
        teacher: {model.name: c/d, parallel.tensor: 4}
        output.best_metric: validation/reward
        """,
    ),
    "verl-sft": (
        VERL_SFT,
        "4 out optim.weight_decay=0.1 data.max_length=2048",
        """
        {algorithm.name: sft, reward: null, cluster: {nodes: 2, devices_per_node: 4}, parallel.tensor: 2,
         optimizer: {lr: 0.001, weight_decay: 0.1}, train: {prompts_per_step: 256, seed: 1},
         data: {train: ./a.parquet, prompt_column: messages, max_prompt_tokens: 2047}, generation.max_new_tokens: 1}
        """,
    ),
    "nemo-sft": (
        NEMO_SFT,
        "policy.train_global_batch_size=64 data.train.output_key=reply",
        """
        {algorithm: {name: sft, kl_coef: 0}, train: {steps: 60, prompts_per_step: 64},
         output.best_metric: validation/loss,
         data: {prompt_column: input, completion_column: reply, answer_column: null}}
        """,
    ),
}


@pytest.mark.parametrize("name", CONVERTED)
def test_what_can_be_trained_converts(name, converted, tmp_path):
    source, words, expected = CONVERTED[name]
    text = converted(source, words)
    assert_has(text, flat(expected))
    if "mtp" not in name:  # which Llama lacks
        (tmp_path / "config.json").write_text(json.dumps(LLAMA))
        planned(text, tmp_path)


def test_a_critic_gets_its_own_settings_and_none_of_the_policys(converted):
    policy = f"{MODEL}.lora_rank=8 {ACTOR}.optim.lr_warmup_steps=5 {ACTOR}.megatron.pipeline_model_parallel_size=2"
    critic = "critic.model.path=c/d critic.megatron.tensor_model_parallel_size=4 critic.optim.lr=3e-5"
    text = converted(VERL_MEGATRON, f"algorithm.adv_estimator=gae {policy} {critic}")
    assert yaml.safe_load(text)["critic"] == {
        "model": {"name": "c/d", "lora": None},
        "parallel": {"tensor": 4, "pipeline": 1},
        "optimizer": {"lr": 3e-5, "warmup_steps": 0},
    }


REFUSED = [
    (VERL, "data.image_key=images", "data.image_key=images: only text"),
    (VERL, f"{MODEL}.path=Qwen/Qwen2.5-VL-7B-Instruct", "model.path=Qwen/Qwen2.5-VL-7B-Instruct: this is a multimodal"),
    (VERL, f"{MODEL}.path=/models/GLM-4.1V-9B-Thinking/", "multimodal"),
    (VERL, "data.train_files=[geo3k/train.parquet]", "data.train_files=.*has images"),
    (NEMO, "policy.is_vlm=true", "policy.is_vlm=true: only text"),
    (NEMO, "data.train.dataset_name=refcoco", "refcoco: this data set has images"),
    (NEMO, "dpo.seed=1", "is for DPO"),
    (NEMO_SFT, "data.train.dataset_name=squad", "dataset_name=squad"),
    (NEMO_SFT, "sft.max_num_step=1", r"sft\.max_num_step: .*sft\.max_num_steps\?"),
    (VERL, f"{MODEL}.lora_rank=8 {MODEL}.target_modules=[q_proj,v_proj]", "target_modules=.*as all-linear"),
    (NEMO_MEGATRON, f"{MEGATRON}.peft={{enabled:true,dropout:0.1}}", "peft.dropout=0.1"),
    (NEMO_MEGATRON, f"{MEGATRON}.peft={{enabled:true,exclude_modules:[linear_fc1]}}", "peft.exclude_modules"),
    (NEMO, f"{ENGINE}.precision=fp8 {ENGINE}.is_mx=true", "is_mx=true"),
    (VERL, f"{MODEL}.mtp={{enable:True,enable_train:True}}", "detach_encoder=false"),
    (NEMO_PPO, "ppo.ppo_epochs=4", r" ppo\.ppo_epochs=4"),
    (NEMO_PPO, "ppo.adv_estimator.gae_lambda_value=1", "gae_lambda_value=1.*as 0.95"),
    (NEMO_PPO, "value.optimizer.name=torch.optim.SGD", "value.optimizer.name=torch.optim.SGD"),
    (VERL, "algorithm.adv_estimator=gae critic.ppo_epochs=2", r"critic\.ppo_epochs=2"),
    (VERL, "algorithm.adv_estimator=gae critic.ppo_mini_batch_size=8", "critic.ppo_mini_batch_size=8.*as 256"),
    (VERL, "algorithm.adv_estimator=gae critic.optim.rate=1", "critic.optim.rate: this is not a known key"),
    (NEMO_DISTILLATION, "loss_fn.kl_type=mixed", "kl_type=mixed.*reverse or forward"),
    (VERL_DISTILLATION, "distillation.distillation_loss.use_task_rewards=True", "use_task_rewards=true"),
    (VERL_DISTILLATION, "+distillation.teacher_models.second.model_path=e/f", "one teacher"),
    (VERL_SFT, "", "give them after it"),
    (VERL_SFT, "4 out engine.dtype=float16", "engine.dtype=float16"),
    (VERL_SFT.replace("sft_trainer", "fsdp_sft_trainer"), "4 out", "it starts verl.trainer.fsdp_sft_trainer"),
    (VERL_MEGATRON, f"{ACTOR}.megatron.pipeline_model_parallel_size=16", "trainer.nnodes=1: .*16 devices, and has 8"),
    (VERL, f"{ROLLOUT}.tensor_model_parallel_size=16", "trainer.nnodes=1: an engine takes"),
]


@pytest.mark.parametrize(("source", "words", "message"), REFUSED, ids=[message for _, _, message in REFUSED])
def test_the_rest_is_refused_by_its_own_name(source, words, message, converted):
    with pytest.raises(InputError, match=message):
        converted(source, words)


@pytest.mark.parametrize("name", ["a/vllm-tuned-7b", "/data/vl/Qwen3-8B", "a/Revision-2"])
def test_a_text_model_is_not_taken_for_a_multimodal_one(name, converted):
    assert_has(converted(VERL, f"{MODEL}.path={name}"), {"model.name": name})


@pytest.mark.parametrize(
    ("expert_parallel", "expected"),
    [(1, {"pipeline_parallel": 4, "data_parallel": 1}), (32, {"pipeline_parallel": 1, "data_parallel": 4})],
)
def test_an_engine_wider_than_a_node_keeps_its_devices(expert_parallel, expected, converted, shared):
    engine = f"{ENGINE}={{tensor_parallel_size:32,expert_parallel_size:{expert_parallel}}}"
    text = converted(NEMO_MEGATRON, f"cluster={{num_nodes:32,gpus_per_node:8}} {engine}")
    assert_has(text, flatten({"tensor_parallel": 8} | expected, "generation"))
    assert "generation.tensor_parallel is 8, not 32" in text
    planned(text, shared / "model-shapes/deepseek-v3")


def test_the_layout_of_verls_qwen3_30b_script_is_placed_on_its_one_node(converted, shared):
    sizes = "tensor_model_parallel_size:4,pipeline_model_parallel_size:2,expert_model_parallel_size:2"
    engine = "tensor_model_parallel_size:4,expert_parallel_size:2,moe_tensor_parallel_size:2,response_length:8192"
    text = converted(VERL_MEGATRON, f"{ACTOR}.megatron={{{sizes}}} {ROLLOUT}={{{engine}}}")
    recipe = planned(text, shared / "model-shapes/qwen3-30b-a3b")
    assert (recipe.parallel.tensor, recipe.parallel.expert, recipe.parallel.expert_tensor) == (4, 2, 2)
    assert recipe.generation.max_new_tokens == 8192


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("is_at_hand", [False, True])
def test_nemotron_3_converts_by_its_name_or_its_config(is_at_hand, has_lora, converted, shared):
    folder = shared / "model-shapes/nemotron-3-super-120b-fp8"
    name = folder if is_at_hand else "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16"
    options = "tensor_model_parallel_size:4,expert_model_parallel_size:32,moe_router_bias_update_rate:0.001"
    words = f"policy.model_name={name} cluster={{num_nodes:32,gpus_per_node:8}} {MEGATRON}={{{options}}}"
    recipe = planned(converted(NEMO_MEGATRON, f"{words} {MEGATRON}.peft.enabled={has_lora}"), folder)
    assert (recipe.parallel.tensor, recipe.parallel.context) == (2, 2)
    assert recipe.model.router_bias_update_rate == (0 if has_lora else 0.001)


def test_a_config_on_this_machine_decides_what_the_model_can_take(converted, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    model = f"policy.model_name={tmp_path}"
    text = converted(NEMO_MEGATRON, f"{model} {MEGATRON}.moe_router_bias_update_rate=0.001")
    assert "router_bias_update_rate:" not in text and "config.json" not in text
    with pytest.raises(InputError, match="multi-token prediction layer"):
        converted(NEMO_MEGATRON, f"{model} {CONVERTED['nemo-mtp'][1]}")


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "nemotron-nano-12b-v2"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25, deadline=None)
@given(data=st.data())
def test_any_layout_that_has_its_devices_passes_plans_checks(shape, converted, shared, data):
    def size(*choices):
        return data.draw(st.sampled_from(choices))

    folder = shared / "model-shapes" / shape
    per_node = size(4, 8)
    trainer = {
        "tensor_model_parallel_size": size(1, 4, 16),
        "pipeline_model_parallel_size": size(1, 2),
        "context_parallel_size": size(1, 2),
        "expert_model_parallel_size": size(1, 8, 32),
        "expert_tensor_parallel_size": size(1, 4, 16),
        "peft.enabled": size(False, True),
    }
    words = [f"{MEGATRON}.{name}={value}" for name, value in trainer.items()]
    words += [f"{ENGINE}.tensor_parallel_size={size(1, 8, 64)}", f"{ENGINE}.expert_parallel_size={size(1, 64)}"]
    words += [f"policy.model_name={folder}", f"cluster={{num_nodes:{128 // per_node},gpus_per_node:{per_node}}}"]
    if size(False, True):
        words.append(f"policy.generation.colocated={{enabled:false,resources:{{num_nodes:{64 // per_node}}}}}")
    recipe = planned(converted(NEMO_MEGATRON, " ".join(words)), folder)
    assert max(recipe.generation.tensor_parallel, recipe.parallel.tensor, recipe.parallel.expert_tensor) <= per_node


@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        (NEMO, "policy.tokenizer.name=c/d", {"model.tokenizer": "c/d"}),
        (
            NEMO,
            "policy.tokenizer={name:A/B,chat_template:default}",
            {"model.tokenizer": None, "data.chat_template": True},
        ),
        (
            NEMO,
            "policy.tokenizer.chat_template='{{messages[0].content}}'",
            {"data.chat_template": "{{messages[0].content}}"},
        ),
        (NEMO, "policy.generation.stop_strings=['</answer>']", {"generation.stop": ["</answer>"]}),
        (VERL, f"{MODEL}.tokenizer_path=c/d", {"model.tokenizer": "c/d"}),
    ],
)
def test_a_tokenizer_a_chat_template_and_stop_strings_carry_over(source, words, expected, converted):
    assert_has(converted(source, words), expected)
