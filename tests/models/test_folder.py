import json
import weakref
from collections.abc import Mapping

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.models import folder, hub
from nemo_rl_mg.models.peft_folder import write_adapter

NAMES = [f"w{number}" for number in range(6)]
TENSOR_BYTES = 16


class LazyWeights(Mapping):
    """Makes each tensor when it is asked for, as an export does, and counts how many are alive at once."""

    def __init__(self):
        self.made = []
        self.most_alive = 0

    def __getitem__(self, name):
        tensor = torch.full([4], float(NAMES.index(name)))
        self.made.append(weakref.ref(tensor))
        alive = [reference for reference in self.made if reference() is not None]
        self.most_alive = max(self.most_alive, len(alive))
        return tensor

    def __iter__(self):
        return iter(NAMES)

    def __len__(self):
        return len(NAMES)


@pytest.fixture
def source(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    tensors = {name: -torch.ones(4) for name in ("w0", "lm_head.weight", "mtp.weight")}
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    return source


def test_each_shard_is_written_before_the_weights_of_later_ones_are_made(source, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARD_BYTES", 2 * TENSOR_BYTES)
    shards_on_disk = []

    def weights():
        for name, tensor in LazyWeights().items():
            shards_on_disk.append(len(list(tmp_path.glob("*.safetensors"))))
            yield name, tensor

    folder.write_folder(tmp_path, weights(), source, "float32")

    assert shards_on_disk == [0, 0, 0, 1, 1, 2]
    shards = {file.name: load_file(file) for file in hub.weight_files(tmp_path)}
    assert [sorted(shard) for shard in shards.values()] == [["w0", "w1"], ["w2", "w3"], ["w4", "w5"], ["mtp.weight"]]
    index = json.loads((tmp_path / hub.INDEX).read_text())
    assert [shards[file][name][0] for name, file in index["weight_map"].items()] == [0, 1, 2, 3, 4, 5, -1]
    assert index["metadata"] == {"total_size": 7 * TENSOR_BYTES}


def test_huggingface_hubs_writer_holds_every_tensor_at_once(tmp_path):
    """This is why the split into shards is our own. Once it streams, `save_torch_state_dict` can replace that."""
    weights = LazyWeights()
    save_torch_state_dict(weights, tmp_path, max_shard_size=2 * TENSOR_BYTES)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert weights.most_alive >= len(NAMES)


def test_a_small_model_is_one_file_with_no_index(source, tmp_path):
    folder.write_folder(tmp_path, LazyWeights().items(), source, "float32")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert json.loads((tmp_path / "config.json").read_text()) == {"torch_dtype": "float32"}


def test_an_adapters_config_lists_its_modules_in_a_fixed_order(tmp_path):
    modules = [f"mlp.{name}_proj" for name in ("down", "gate", "up")] + [f"self_attn.{name}_proj" for name in "koqv"]
    factors = {f"model.layers.0.{name}.weight": (torch.ones(2, 4), torch.ones(4, 2)) for name in reversed(modules)}
    write_adapter(tmp_path, factors, load_recipe({"model": {"name": "a/b", "lora": {"rank": 2}}}).model)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["target_modules"] == modules
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 2, 2)
