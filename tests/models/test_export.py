"""Import and export by slices. The oracles are the folder itself, the bridge's export and safetensors' reader."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import RunError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.peft_folder import write_adapter
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, on_ranks, recipe_for

SMALL_BUCKETS = "generation.bucket_mib=0.02"  # so that most tensors go in several pieces
SHARD_BYTES = 50_000
slow = pytest.mark.slow


def export_in_shards(rank, folder):
    """Returns the files that this rank wrote."""
    from nemo_rl_mg.models import exporting

    with (
        patch.object(exporting, "SHARD_BYTES", SHARD_BYTES),
        patch.object(exporting, "ShardFile", side_effect=exporting.ShardFile) as files,
    ):
        rank.worker.export(folder)
    return [call.args[0].name for call in files.call_args_list]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("nemotron_h_moe", "tensor=2 pipeline=2 expert_tensor=2 model.dtype=bfloat16"),
        ("qwen3_next", "tensor=2 expert=2"),
        ("qwen3_moe", "data=3 fully_sharded=true"),
        pytest.param("llama", "tensor=2 pipeline=2 virtual_pipeline=2", marks=slow),
        pytest.param("qwen2", "tensor=2 data=2 model.lora.rank=4", marks=slow),
        pytest.param("deepseek_v3", "tensor=2 data=2 expert=4", marks=slow),
        pytest.param("nemotron_h", "tensor=2 data=2 fully_sharded=true model.lora.rank=4", marks=slow),
        pytest.param("qwen3_next", "data=2 expert=2 fully_sharded=true", marks=slow),
    ],
)
def test_all_ranks_write_an_export_that_equals_the_bridges(small_model, tmp_path, family, layout):
    recipe = recipe_for(small_model(family), layout, SMALL_BUCKETS, "optimizer.lr=0.01")

    def work():
        rank = Rank(recipe)
        rank.update(oracle.random_batch())
        return export_in_shards(rank, tmp_path), rank.weights(), len(rank.worker.model.placements.gathered)

    written, (wanted, *_), gathered = zip(*run_ranks(recipe.trainer_ranks, work), strict=True)
    torch.testing.assert_close(oracle.read_weights(tmp_path), wanted, rtol=0, atol=0)
    counts = [len(files) for files in written]
    assert max(counts) - 1 <= min(counts) > 0
    assert sorted(name for files in written for name in files) == [file.name for file in hub.weight_files(tmp_path)]
    assert set(gathered) == {0}
    index = json.loads((tmp_path / hub.INDEX).read_text())
    assert index["metadata"] == {"total_size": sum(tensor.nbytes for tensor in wanted.values())}


@pytest.mark.parametrize(
    "layout", ["tensor=2 pipeline=2 expert=2", pytest.param("tensor=2 data=2 fully_sharded=true", marks=slow)]
)
def test_a_mapping_that_changes_values_is_gathered_and_no_other(small_model, tmp_path, layout):
    """As for a family whose folder has some weights with the other sign."""
    recipe = recipe_for(folder := small_model("qwen3_moe"), layout, SMALL_BUCKETS)

    def work():
        from megatron.bridge.models.conversion.param_mapping import RowParallelMapping as Mapping

        to_megatron, to_folder = Mapping.hf_to_megatron, Mapping.megatron_to_hf
        with patch.multiple(
            Mapping,
            hf_to_megatron=lambda self, tensor, module: -to_megatron(self, tensor, module),
            megatron_to_hf=lambda self, *more: {name: -tensor for name, tensor in to_folder(self, *more).items()},
        ):
            rank = Rank(recipe)
            export_in_shards(rank, tmp_path)
        # Without the patch, the bridge gives them as Megatron has them.
        gathered = rank.worker.model._gather_in_stage(rank.worker.optimizer.read or torch.Tensor.detach)
        return {name: tensor.clone() for name, tensor in gathered}

    in_megatron = {
        name: tensor for of_rank in run_ranks(recipe.trainer_ranks, work) for name, tensor in of_rank.items()
    }
    stored = oracle.read_weights(folder)
    negated = {name: -tensor for name, tensor in stored.items() if name.endswith(("o_proj.weight", "down_proj.weight"))}
    torch.testing.assert_close(in_megatron, negated, rtol=0, atol=0)
    torch.testing.assert_close(oracle.read_weights(tmp_path), stored, rtol=0, atol=0)


def test_a_small_model_is_one_file_that_keeps_what_is_not_trained(small_model, tmp_path):
    source, export = shutil.copytree(small_model("llama"), tmp_path / "source"), tmp_path / "export"
    untrained = {"mtp.weight": torch.randn(70, 3, 50), "mtp.count": torch.tensor(7), "mtp.mask": torch.rand(3) > 0.5}
    weights = oracle.read_weights(source) | untrained
    stale_head = {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights | stale_head, source / "model.safetensors")
    export.mkdir()

    on_ranks(recipe_for(source, "tensor=2", SMALL_BUCKETS), lambda rank: rank.worker.export(export))

    assert [file.name for file in export.glob("model*")] == ["model.safetensors"]
    torch.testing.assert_close(oracle.read_weights(export), weights, rtol=0, atol=0)


def test_a_rank_that_cannot_write_leaves_none_waiting(small_model, tmp_path):
    recipe = recipe_for(small_model("qwen3"), "tensor=2", SMALL_BUCKETS)

    def work():
        rank = Rank(recipe)
        try:
            export_in_shards(rank, tmp_path / "absent" if torch.distributed.get_rank() else tmp_path)
        except RunError as error:
            return str(error)

    first, second = run_ranks(2, work)
    assert first is None
    assert second.startswith(f"Writing {tmp_path / 'absent'} failed")


def test_an_adapters_config_lists_its_modules_in_a_fixed_order(small_model, tmp_path):
    modules = [f"mlp.{name}_proj" for name in ("down", "gate", "up")] + [f"self_attn.{name}_proj" for name in "koqv"]
    factors = {f"model.layers.0.{name}.weight": (torch.ones(2, 4), torch.ones(4, 2)) for name in reversed(modules)}
    write_adapter(
        tmp_path, factors, load_recipe({"model": {"name": str(small_model("llama")), "lora": {"rank": 2}}}).model
    )
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["target_modules"] == modules
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 2, 2)
