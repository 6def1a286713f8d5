"""The multi-token prediction layer learns as it would in `transformers`, and the policy as it would without it."""

import pytest
import torch

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.source import Source
from tests.support import agreement, oracle
from tests.support.mtp import WithMtp
from tests.support.workers import gpu_recipe_for, on_ranks, recipe_for

MTP = "model.train_mtp=true"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "layout", "layer_spec"),
    [
        ("glm4_moe", "tensor=2 pipeline=2 expert=2", None),
        ("nemotron_3", "context=2", None),
        pytest.param("qwen3_5", "pipeline=2 virtual_pipeline=2", None, marks=slow),
        pytest.param("qwen3_5_moe", "data=2 expert=2 fully_sharded=true", None, marks=slow),
        pytest.param("qwen3_next", "data=2 model.recompute_activations=true", None, marks=slow),
        pytest.param("deepseek_v3", "tensor=2 train.packing=false", None, marks=slow),
        pytest.param("glm_moe_dsa", "", None, marks=slow),
        pytest.param("glm4_moe", "pipeline=2", "transformer_engine", marks=slow),
        pytest.param("nemotron_3", "tensor=2", "transformer_engine", marks=slow),
    ],
)
def test_both_gradients_match_transformers(small_model, tmp_path, family, layout, layer_spec):
    model, batch = WithMtp(small_model, family, tmp_path / "model"), oracle.random_batch()
    if layer_spec:
        recipe = gpu_recipe_for(model.folder, layer_spec, layout, MTP, "model.dtype=float32")
    else:
        recipe = recipe_for(model.folder, layout, MTP)

    gradients, metrics = on_ranks(recipe, lambda rank: (rank.gradients(batch), rank.update(batch)))

    loss, of_draft = model.loss_and_gradients(batch)
    _, of_policy = agreement.expected(model.policy)
    oracle.assert_same_tensors(gradients, of_policy | of_draft, 1e-4)
    assert metrics["mtp_loss"] == pytest.approx(loss, rel=1e-4)
    policy_norm = torch.cat([one.flatten() for one in of_policy.values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(policy_norm, rel=1e-4)


def test_it_is_saved_and_exported_and_never_changes_the_policys_update(small_model, tmp_path):
    model, batch = WithMtp(small_model, "deepseek_v3", tmp_path / "model"), oracle.random_batch()
    # Every update is clipped, and with so large an epsilon Adam does not undo that.
    settings = ["optimizer.lr=0.1", "optimizer.eps=0.1", "optimizer.max_grad_norm=0.1"]
    (export := tmp_path / "export").mkdir()

    def train(rank, saves):
        losses = [rank.update(batch).get("mtp_loss") for _ in range(3)]
        if saves:
            rank.worker.start_save(tmp_path)
            rank.worker.finish_save()
        return losses, rank.weights()

    def resume(rank):
        rank.worker.load(tmp_path)
        rank.worker.export(export)

    losses, weights = on_ranks(recipe_for(model.folder, "tensor=2", MTP, *settings), lambda rank: train(rank, True))
    _, alone = on_ranks(recipe_for(model.folder, "", *settings), lambda rank: train(rank, False))
    on_ranks(recipe_for(model.folder, "pipeline=2", MTP, *settings), resume)

    assert losses[2] < losses[0]
    torch.testing.assert_close({name: weights[name] for name in alone}, alone, rtol=0, atol=1e-6)
    assert not weights["model.layers.4.eh_proj.weight"].equal(model.parts["projection"])
    copies = {copy: weights[original] for copy, original in model.layout["copies"].items()}
    torch.testing.assert_close(oracle.read_weights(export), weights | copies, rtol=0, atol=0)


def test_a_model_without_one_is_refused_before_any_worker_starts(small_model):
    with pytest.raises(InputError, match="none of qwen3 models can be imported"):
        recipe_for(small_model("qwen3"), "", MTP)
    with pytest.raises(InputError, match=r"model\.train_mtp can't be used with model\.lora"):
        recipe_for(small_model("glm4_moe"), "", MTP, "model.lora.rank=4")
    with pytest.raises(InputError, match=r"model\.layers\.4\.eh_proj\.weight is missing"):
        Source(recipe_for(small_model("glm4_moe"), "", MTP).model, has_mtp=True).check()
