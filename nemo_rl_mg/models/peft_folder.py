"""LoRA's factors, as a folder that PEFT loads.

PEFT writes the config. Its writer of weights is a method of a transformers model that it has adapted, which a trainer
does not have. So the factors get PEFT's names here, and safetensors writes them.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_mg.config.schema import Model

Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by their weight's name
Experts = dict[int, Factors]  # of one layer, by the expert's number and then by projection

EXPERT_PROJECTION = re.compile(r"(?P<layer>.+\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)")


def write_adapter(folder: Path, factors: Factors, model: Model) -> None:
    modules, expert_layers = _split_off_experts(factors)
    target_modules = {".".join(name.split(".")[-2:]) for name in modules}  # such as self_attn.q_proj
    target_parameters = None
    # transformers stacks a layer's experts in two parameters. PEFT wraps the first, and then that for the second.
    for name, experts in expert_layers.items():
        up_projections = [projection for projection in ("gate_proj", "up_proj") if projection in experts[0]]
        modules[f"{name}.base_layer"] = _stacked(experts, up_projections)
        modules[name] = _stacked(experts, ["down_proj"])
        up_parameter = "experts.gate_up_proj" if len(up_projections) == 2 else "experts.up_proj"
        target_parameters = [up_parameter, "experts.down_proj"]
    _write_factors(folder, modules)
    _write_config(folder, model, sorted(target_modules), target_parameters)


def _split_off_experts(factors: Factors) -> tuple[Factors, dict[str, Experts]]:
    """Both by the names of transformers' modules."""
    modules: Factors = {}
    expert_layers: dict[str, Experts] = defaultdict(lambda: defaultdict(dict))
    for weight_name, pair in factors.items():
        name = weight_name.removesuffix(".weight")
        name = name.replace("backbone.", "model.")  # as transformers renames Nemotron-H's
        if expert := EXPERT_PROJECTION.fullmatch(name):
            experts = expert_layers[expert["layer"]]
            experts[int(expert["number"])][expert["projection"]] = pair
        else:
            modules[name] = pair
    return modules, expert_layers


def _stacked(experts: Experts, projections: Sequence[str]) -> tuple[Tensor, Tensor]:
    """A [experts × rank, inputs] and B [outputs, rank × experts], of projections that share their A.

    With 2 experts and rank 2, A's rows are e0r0 e0r1 e1r0 e1r1, and B's columns are e0r0 e1r0 e0r1 e1r1.
    """
    a_by_expert = []
    b_by_expert = []
    for number in sorted(experts):
        pairs = [experts[number][projection] for projection in projections]
        shared_a, _ = pairs[0]
        a_by_expert.append(shared_a)
        b_by_expert.append(torch.cat([b for _, b in pairs]))
    return torch.cat(a_by_expert), torch.stack(b_by_expert, dim=2).flatten(1)


def _write_factors(folder: Path, modules: Factors) -> None:
    tensors = {}
    for name, (a, b) in modules.items():
        # Copies, since projections that Megatron fuses share one A, and safetensors refuses shared memory.
        tensors[f"base_model.model.{name}.lora_A.weight"] = a.clone(memory_format=torch.contiguous_format)
        tensors[f"base_model.model.{name}.lora_B.weight"] = b.clone(memory_format=torch.contiguous_format)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _write_config(folder: Path, model: Model, target_modules: list[str], target_parameters: list[str] | None) -> None:
    from peft import LoraConfig  # slow to import, and only a run with LoRA needs it

    assert model.lora
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name,
        r=model.lora.rank,
        lora_alpha=model.lora.alpha or model.lora.rank,
        target_parameters=target_parameters,
    )
    # The constructor would make a set of this, whose order in the file would differ from run to run.
    config.target_modules = target_modules
    config.save_pretrained(str(folder))
