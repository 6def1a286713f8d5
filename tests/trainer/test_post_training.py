"""What SFT, PPO, distillation, LoRA and FP8 add that needs no worker."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.divergence import top_k_kl
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.policy.microbatch import lay_out
from nemo_rl_mg.resolve.recipe import resolve, resolve_roles
from nemo_rl_mg.rollout.demonstrations import Demonstrations
from nemo_rl_mg.rollout.samples import to_batch
from nemo_rl_mg.trainer.inputs import read_inputs
from tests.support import oracle
from tests.support.models import save_model, save_tokenizer
from tests.support.ranks import run_ranks

BASE = {"model": {"name": "a/b"}}
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
FORGETS = TURNS.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


def say(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def demonstrate(tmp_path):
    """A row's tokens, with the trained ones in brackets."""

    def render(row, *overrides, template=TURNS):
        save_tokenizer(save_model(tmp_path / "model", "qwen3"), template)
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        values = {"model": {"name": str(tmp_path / "model")}, "data": {"train": str(tmp_path / "rows.jsonl")}}
        recipe = resolve(load_recipe(values, ["algorithm.name=sft", "generation.max_new_tokens=32", *overrides]))
        inputs = read_inputs(recipe)
        batch = to_batch(Demonstrations(inputs.train, 1, 0).take(1).samples, 0)
        texts = map(inputs.chat.tokenizer.decode, batch.tokens.tolist())
        marked = (f"[{text}]" if trained else text for text, trained in zip(texts, batch.is_response, strict=True))
        return "".join(marked).replace("][", "")

    return render


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "hi", "completion": "yo"}, "u:hi</s>\na:[yo</s>]"),
        ({"question": "1+1", "answer": "so\n#### 2"}, "u:1+1</s>\na:[so\n#### 2</s>]"),
        ({"problem": "p", "generated_solution": "s", "expected_answer": "1"}, "u:p</s>\na:[s</s>]"),
        ({"messages": say("a", "b", "c", "d")}, "u:a</s>\na:[b</s>]\nu:c</s>\na:[d</s>]"),
        ({"prompt": say("a", "b", "c"), "completion": say("", "d")[1:]}, "u:a</s>\na:b</s>\nu:c</s>\na:[d</s>]"),
    ],
)
def test_sft_trains_on_the_replies_and_their_end_tokens(demonstrate, row, expected):
    assert demonstrate(row) == expected


def test_sft_keeps_a_reply_that_the_template_would_rewrite(demonstrate):
    found = demonstrate({"messages": say("a", "hm|b", "c", "d")}, template=FORGETS)
    assert found == "u:a</s>\na:[hm|b</s>]\nu:c</s>\na:[d</s>]"


@pytest.mark.parametrize("tools", [[{"name": "add"}], '[{"name": "add"}]'])
def test_sft_shows_a_rows_own_tools_and_leaves_out_an_unanswered_message(demonstrate, tools):
    found = demonstrate({"messages": say("a", "b", "c"), "tools": tools}, template="{{ tools[0].name }} " + TURNS)
    assert found == "add u:a</s>\na:[b</s>]"


def test_a_teacher_that_is_too_short_is_refused(small_model):
    values = {"model": {"name": str(small_model("llama"))}, "teacher": {"model": {"name": str(small_model("qwen3"))}}}
    with pytest.raises(InputError, match="takes only 512 tokens"):
        resolve_roles(resolve(load_recipe(values, ["algorithm.name=distill"])))


def test_sft_without_a_template_adds_the_end_token(demonstrate):
    assert demonstrate({"prompt": "1+", "completion": "1"}, "data.chat_template=false") == "1+[1</s>]"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "hi"}, "data.completion_column"),
        ({"prompt": "hi", "completion": " "}, "line 1: completion must be text"),
        ({"prompt": "hi", "completion": say("a")}, "must have a reply"),
        ({"messages": say("a", "b")[1:]}, "must have a reply"),
        ({"prompt": "hi", "completion": "x" * 600}, "it has 609 tokens"),
    ],
)
def test_a_bad_demonstration_is_named(demonstrate, row, message):
    with pytest.raises(InputError, match=message):
        demonstrate(row, "data.long_prompts=refuse")


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.floats(0, 1), st.floats(0, 1))
def test_gae_follows_its_recursion(lengths, discount, trust):
    generator = torch.Generator().manual_seed(0)
    values, rewards = torch.randn(sum(lengths), generator=generator), torch.randn(len(lengths), generator=generator)
    batch = Batch.from_sequences([[1]] * len(lengths), [[2] * length for length in lengths])
    recipe = load_recipe(BASE | {"algorithm": {"name": "ppo", "discount": discount, "gae_lambda": trust}})
    batch = with_advantages(batch.with_token_fields(values=values).with_sequence_fields(rewards=rewards), recipe)
    expected = []
    for own, reward in zip(values.split(lengths), rewards.tolist(), strict=True):
        backwards, following, advantage = [], 0, 0
        for value in reversed(own.tolist()):
            advantage = reward + discount * following - value + discount * trust * advantage
            backwards, following, reward = [advantage, *backwards], value, 0
        expected += backwards
    expected = torch.tensor(expected)
    torch.testing.assert_close(batch["returns"], expected + values, atol=1e-5, rtol=0)
    torch.testing.assert_close(batch["advantages"], (expected - expected.mean()) / expected.std(), atol=1e-4, rtol=0)


def test_the_top_k_kl_rises_to_the_whole_one():
    p, q = torch.randn(2, 50, 20, generator=torch.Generator().manual_seed(0)).log_softmax(2)
    found = torch.stack([top_k_kl(p[:, :k], q[:, :k]) for k in range(1, 21)])
    assert (found[0] >= 0).all() and (found.diff(dim=0) > -1e-5).all()
    torch.testing.assert_close(found[-1], (p.exp() * (p - q)).sum(1))


def test_a_critic_inherits_and_a_teacher_does_not():
    policy = ["parallel.tensor=2", "optimizer.eps=0.5", "model.lora.rank=2", "model.dtype=bfloat16"]
    critic = recipe_of("critic", load_recipe(BASE, [*policy, "algorithm.name=ppo", "critic.optimizer.lr=0.1"]))
    assert (critic.model.name, critic.parallel.tensor, critic.optimizer.eps, critic.optimizer.lr) == (
        "a/b",
        2,
        0.5,
        0.1,
    )
    own = load_recipe(BASE, [*policy, "algorithm.name=ppo", "critic.model.lora.alpha=6"])
    assert recipe_of("critic", own).model.lora.scale == 3
    teacher = recipe_of("teacher", load_recipe(BASE, [*policy, "algorithm.name=distill", "teacher.model.name=c/d"]))
    assert (teacher.parallel.tensor, teacher.model.lora, teacher.model.dtype) == (1, None, "bfloat16")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.name=distill", "teacher.model.name is required"),
        ("algorithm.name=ppo critic.optimizer.lrr=1", "critic.optimizer.lrr is not a key"),
        ("algorithm.name=ppo critic.parallel.tensor=3", "For the critic: parallel.tensor"),
        ("critic.optimizer.lr=1", "only algorithm.name=ppo"),
        ("algorithm.critic_warmup_steps=1", "needs a critic"),
        ("algorithm.distill_kl=forward", "needs a teacher"),
        ("algorithm.name=sft algorithm.overlong_share=0.1", "needs an advantage"),
        ("algorithm.name=distill teacher.model.name=c/d teacher.model.lora.rank=2", "would load no adapter"),
        ("data.completion_column=reply", "only algorithm.name=sft"),
        ("model.lora.rank=2 model.megatron.moe_grouped_gemm=true", "can't have adapters"),
        ("algorithm.advantage=none", "the loss needs one"),
        ("algorithm.name=sft generation.top_k=5", "generation.top_k is set"),
        ("algorithm.name=sft reward=math", "reward is set"),
        ("model.lora.rnk=2", "Did you mean model.lora.rank"),
        ("model.lora.rank=0", "model.lora.rank must be a whole number"),
        ("model.lora.targets=[head]", "attention or mlp or experts or mamba"),
        ("model.lora.rank=3 parallel.tensor=2", "must divide model.lora.rank"),
        ("parallel.fully_sharded=true parallel.pipeline=2", "nearest valid layout has parallel.pipeline=1"),
        ("model.megatron.fp8=e5m2", "e4m3 or hybrid"),
        ("model.megatron.fp8=hybrid cluster.device=cpu", "needs a GPU"),
        ("model.megatron.fp8=hybrid model.megatron.fp8_param=true", "fp8_param can't be used"),
        ("model.megatron.fp8_recipe=mxfp8", "needs model.megatron.fp8"),
        ("generation.vllm.quantization=awq", "must be fp8"),
        ("generation.vllm.quantization=fp8 model.dtype=float32", "model.dtype=bfloat16"),
    ],
)
def test_a_setting_that_would_do_nothing_or_fail_late_is_refused(small_model, overrides, message):
    values = {"model": {"name": str(small_model("llama"))}, "cluster": {"devices_per_node": 2}}
    with pytest.raises(InputError, match=message):
        resolve_roles(resolve(load_recipe(values, overrides.split()), here=False), here=False)


def test_a_teacher_with_another_tokenizer_is_refused(small_model):
    with pytest.raises(InputError, match=r"For the teacher: .* tokenizer gives other ids"):
        read_inputs(resolve(load_recipe("distill-small-hybrid-cpu", [f"teacher.model.name={small_model('llama')}"])))


def test_fp8_warns_that_it_has_never_run_and_gets_whole_tiles_of_tokens(small_model, caplog):
    fp8 = ["model.megatron.fp8=hybrid", "generation.vllm.quantization=fp8"]
    recipe = resolve(load_recipe({"model": {"name": str(small_model("llama"))}}, fp8), here=False)
    assert "never been run" in caplog.text
    (tokens,) = run_ranks(1, lambda: lay_out(oracle.random_batch(), recipe, 0, torch.device("cpu")).tokens.numel())
    assert tokens % 32 == 0
