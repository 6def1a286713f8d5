"""LoRA's factors, as a folder that PEFT loads.

PEFT writes the config. Its writer of weights is a method of a transformers model that it has adapted, which a trainer
does not have. So the factors get PEFT's names here, and safetensors writes them.
"""

import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_mg.config.schema import Model
from nemo_rl_mg.files import writing
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.models.families import Family

Factors = dict[str, tuple[Tensor, Tensor]]  # A and B, by their weight's name
Experts = dict[int, Factors]  # of one layer, by the expert's number and then by the end of the weight's name

EXPERT_PROJECTION = re.compile(r"(?P<layer>.+\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)")


def write_adapter(folder: Path, factors: Factors, model: Model) -> None:
    config = config_of(model)
    family = config.family
    # With a tower, `transformers` has the text model one level down.
    text_model = "model.language_model." if family.is_tested and "text_config" in config.whole else "model."
    modules, expert_layers = _split_off_experts(factors, family, text_model)
    target_modules = {".".join(name.split(".")[-2:]) for name in modules}  # such as self_attn.q_proj
    if text_model != "model.":  # the tower may have modules of those names too
        target_modules = set(modules)
    target_parameters = None
    # transformers stacks a layer's experts in two parameters. PEFT wraps the first, and then that for the second.
    for name, experts in expert_layers.items():
        up_stack, down_stack = _stacks_with(experts[0], family)
        modules[f"{name}.base_layer"] = _stacked(experts, up_stack, family)
        modules[name] = _stacked(experts, down_stack, family)
        target_parameters = [f"experts.{up_stack}", f"experts.{down_stack}"]
    _write_factors(folder, modules)
    _write_config(folder, model, sorted(target_modules), target_parameters)


def _split_off_experts(factors: Factors, family: Family, text_model: str) -> tuple[Factors, dict[str, Experts]]:
    """Both by the names of transformers' modules."""
    modules: Factors = {}
    expert_layers: dict[str, Experts] = defaultdict(lambda: defaultdict(dict))
    for weight_name, pair in factors.items():
        name = weight_name.removesuffix(".weight")
        for plain, loaded in family.module_names.items():
            name = name.replace(plain, loaded)
        name = text_model + name.removeprefix("model.")
        if expert := EXPERT_PROJECTION.fullmatch(name):
            experts = expert_layers[expert["layer"]]
            experts[int(expert["number"])][f"{expert['projection']}.weight"] = pair
        else:
            modules[name] = pair
    return modules, expert_layers


def _stacks_with(expert: Factors, family: Family) -> list[str]:
    """The names of the stacks that these weights fill. One with a gate goes before one without."""
    left = set(expert)
    stacks = []
    for stack, takes in family.stacks.items():
        if left.issuperset(takes):
            stacks.append(stack)
            left.difference_update(takes)
    return stacks


def _stacked(experts: Experts, stack: str, family: Family) -> tuple[Tensor, Tensor]:
    """A [experts × rank, inputs] and B [outputs, rank × experts], of projections that share their A.

    With 2 experts and rank 2, A's rows are e0r0 e0r1 e1r0 e1r1, and B's columns are e0r0 e1r0 e0r1 e1r1.
    """
    takes = family.stacks[stack]
    a_by_expert = []
    b_by_expert = []
    for number in sorted(experts):
        pairs = [experts[number][ending] for ending in takes]
        shared_a, _ = pairs[0]
        a_by_expert.append(shared_a)
        # B's rows are in the order of the stack's outputs.
        whole_b = torch.empty_like(torch.cat([b for _, b in pairs]))
        for take, (_, b) in zip(takes.values(), pairs, strict=True):
            take(whole_b.T if family.has_transposed_stacks else whole_b).copy_(b)
        b_by_expert.append(whole_b)
    return torch.cat(a_by_expert), torch.stack(b_by_expert, dim=2).flatten(1)


def _write_factors(folder: Path, modules: Factors) -> None:
    tensors = {}
    for name, (a, b) in modules.items():
        # Copies, since projections that Megatron fuses share one A, and safetensors refuses shared memory.
        tensors[f"base_model.model.{name}.lora_A.weight"] = a.clone(memory_format=torch.contiguous_format)
        tensors[f"base_model.model.{name}.lora_B.weight"] = b.clone(memory_format=torch.contiguous_format)
    with writing(folder):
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
    with writing(folder):
        config.save_pretrained(str(folder))
