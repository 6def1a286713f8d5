import re
from collections import defaultdict

import pytest
import torch
from peft import PeftModel

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from tests.support import oracle
from tests.support.workers import on_ranks, recipe_for

LORA = ["model.lora.rank=4", "model.lora.alpha=8", "optimizer.lr=1e-2"]
SLOW = pytest.mark.slow


def sharing_a(name):
    """One name for the weights that Megatron fuses, which share their factor A."""
    return re.sub(r"\.[qkv]_proj", ".qkv", re.sub(r"\.(gate_proj|up_proj|w1|w3)", ".fc1", name))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ""),
        ("qwen3_moe", ""),
        ("nemotron_h", ""),
        ("llama", "tensor=2 pipeline=2 model.recompute_activations=true"),
        ("qwen3_moe", "tensor=2 data=2 expert=2"),
        ("nemotron_h", "tensor=2 pipeline=2"),
        ("qwen3_moe", "tensor=2 data=2 expert=2 fully_sharded=true"),
        pytest.param("llama", "data=3 fully_sharded=true model.recompute_activations=true", marks=SLOW),
        pytest.param("nemotron_h", "tensor=2 context=2 fully_sharded=true", marks=SLOW),
        pytest.param("deepseek_v3", "data=2 fully_sharded=true", marks=SLOW),
        pytest.param("qwen2", "context=2 data=2", marks=SLOW),
        pytest.param("nemotron_h_moe", "pipeline=2 data=2 expert=2", marks=SLOW),
        pytest.param("deepseek_v3", "tensor=2", marks=SLOW),
        pytest.param("qwen3_next", "tensor=2 expert=2", marks=SLOW),
        *(
            pytest.param(family, "tensor=2 expert=2", marks=SLOW)
            for family in ("qwen3_5_moe", "nemotron_3", "glm4_moe", "gpt_oss", "kimi_k25", "minimax_m2", "glm_moe_dsa")
        ),
    ],
)
def test_adapters_learn_as_pefts_do_and_load_there(small_model, tmp_path, family, layout):
    folder, batch = small_model(family), oracle.random_batch()

    def work(rank):
        rank.update(batch)  # so that B is not 0
        rank.worker.export(tmp_path / "hf")
        rank.worker.export_adapter(tmp_path)
        model = rank.worker.model
        factors = model.adapters.factors(rank.worker.optimizer.read)
        return rank.logprobs(batch), rank.logprobs(batch, reference=True), factors, rank.gradients(batch)

    (tmp_path / "hf").mkdir()
    logprobs, reference, factors, gradients = on_ranks(recipe_for(folder, layout, *LORA), work)
    merged = oracle.load(tmp_path / "hf")
    adapted = PeftModel.from_pretrained(oracle.load(folder), tmp_path)
    for model, found in ((oracle.load(folder), reference), (adapted, logprobs), (merged, logprobs)):
        torch.testing.assert_close(found, oracle.scores(model, batch).logprobs, atol=1e-4, rtol=0)
    assert (logprobs - reference).abs().mean() > 0.01
    kinds = {"llama": ["q_proj", "o_proj", "down_proj"], "qwen3_moe": ["experts.3.up_proj"], "nemotron_h": ["in_proj"]}
    assert all(any(kind in name for name in factors) for kind in kinds.get(family, []))

    # By the chain rule, from the gradient of each merged weight, W + 2 B A.
    of_merged = oracle.gradients(merged, oracle.plain_loss(oracle.scores(merged, batch), batch).mean())
    of_shared_a = defaultdict(int)
    expected_of_b = {}
    for name, (a, b) in factors.items():
        of_shared_a[sharing_a(name)] += 2 * b.T @ of_merged[name]
        expected_of_b[name] = 2 * of_merged[name] @ a.T
    expected_of_a = {name: of_shared_a[sharing_a(name)] for name in factors}
    oracle.assert_same_tensors({name: of_a for name, (of_a, _) in gradients.items()}, expected_of_a, 1e-4)
    oracle.assert_same_tensors({name: of_b for name, (_, of_b) in gradients.items()}, expected_of_b, 1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "tensor=2 expert=2"),
        ("nemotron_h", "tensor=2 pipeline=2"),
        pytest.param("nemotron_h_moe", "tensor=2 data=2 expert=2 fully_sharded=true", marks=SLOW),
    ],
)
def test_adapters_start_alike_and_resume_in_any_layout(small_model, tmp_path, family, layout):
    batch = oracle.random_batch()

    def train(rank, saves):
        rank.update(batch)
        if saves:
            rank.worker.start_save(tmp_path)
            rank.worker.finish_save()
        rank.update(batch)
        return rank.logprobs(batch)

    def resume(rank):
        rank.worker.load(tmp_path)
        rank.update(batch)
        return rank.logprobs(batch)

    alone = recipe_for(small_model(family), "", *LORA, "optimizer.eps=1e-4")
    parallel = recipe_for(small_model(family), layout, *LORA, "optimizer.eps=1e-4")
    expected = on_ranks(parallel, lambda rank: train(rank, saves=True))
    for work in (resume, lambda rank: train(rank, saves=False)):
        torch.testing.assert_close(on_ranks(alone, work), expected, atol=1e-3, rtol=0)

    checkpoint_bytes = sum(file.stat().st_size for file in tmp_path.glob("*.distcp"))
    model_bytes = hub.weight_files(small_model(family))[0].stat().st_size
    assert checkpoint_bytes < 3 * model_bytes  # the whole model with its two moments would take that


def test_targets_that_the_model_lacks_are_refused(small_model):
    with pytest.raises(InputError, match="has no mamba projection"):
        on_ranks(recipe_for(small_model("llama"), "pipeline=2", "model.lora.targets=[mamba]"), lambda rank: None)
