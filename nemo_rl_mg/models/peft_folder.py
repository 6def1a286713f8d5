"""LoRA's factors, as a folder that PEFT loads."""

import json
import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_mg.config.schema import Model

Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by their weight's name


def write_adapter(folder: Path, factors: Factors, model: Model) -> None:
    assert model.lora
    modules: Factors = {}
    experts: dict[str, dict[int, Factors]] = defaultdict(lambda: defaultdict(dict))
    for name, pair in factors.items():
        name = name.removesuffix(".weight").replace("backbone.", "model.")  # as transformers renames Nemotron-H's
        if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)", name):
            experts[expert[1]][int(expert[2])][expert[3]] = pair
        else:
            modules[name] = pair
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha or model.lora.rank,
        "target_modules": sorted({".".join(name.split(".")[-2:]) for name in modules}),
    }
    # transformers stacks a layer's experts in two parameters. PEFT wraps the first, and then that for the second.
    for name, layer in experts.items():
        ups: list[str] = [kind for kind in ("gate_proj", "up_proj") if kind in layer[0]]
        modules |= {f"{name}.base_layer": _stacked(layer, ups), name: _stacked(layer, ["down_proj"])}
        config["target_parameters"] = [f"experts.{'gate_' * (len(ups) - 1)}up_proj", "experts.down_proj"]
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor.clone(memory_format=torch.contiguous_format)
        for name, pair in modules.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _stacked(layer: dict[int, Factors], kinds: list[str]) -> tuple[Tensor, Tensor]:
    """[experts × rank, inputs] and [outputs, rank × experts], of projections that share their A."""
    experts = [layer[number] for number in sorted(layer)]
    a = torch.cat([expert[kinds[0]][0] for expert in experts])
    return a, torch.stack([torch.cat([expert[kind][1] for kind in kinds]) for expert in experts], 2).flatten(1)
