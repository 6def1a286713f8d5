"""Checks the options that a recipe passes through to Megatron and vLLM."""

import ast
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.errors import nearest

# Upstream options that one of our keys decides, so that the trainer and the generator can't be set apart.
MEGATRON_DECIDED_BY = {
    "tensor_model_parallel_size": "parallel.tensor",
    "sequence_parallel": "parallel.tensor",
    "pipeline_model_parallel_size": "parallel.pipeline",
    "virtual_pipeline_model_parallel_size": "parallel.virtual_pipeline",
    "pipeline_model_parallel_layout": "parallel.layers_per_stage",
    "num_layers_in_first_pipeline_stage": "parallel.layers_per_stage",
    "num_layers_in_last_pipeline_stage": "parallel.layers_per_stage",
    "context_parallel_size": "parallel.context",
    "expert_model_parallel_size": "parallel.expert",
    "expert_tensor_parallel_size": "parallel.expert_tensor",
    "params_dtype": "model.dtype",
    "bf16": "model.dtype",
    "fp16": "model.dtype",
    "moe_router_dtype": "model.router_dtype",
    "moe_enable_routing_replay": "generation.replay_routes",
    "moe_aux_loss_coeff": "model.router_aux_loss_coef",
    "calculate_per_token_loss": "algorithm.aggregation",
}
VLLM_DECIDED_BY = {
    "model": "model.name",
    "load_format": "model.name",
    "dtype": "model.dtype",
    "tensor_parallel_size": "generation.tensor_parallel",
    "pipeline_parallel_size": "generation.pipeline_parallel",
    "data_parallel_size": "generation.data_parallel",
    "enable_expert_parallel": "generation.expert_parallel",
    "enable_return_routed_experts": "generation.replay_routes",
    "enable_sleep_mode": "generation.dedicated_devices",
    "distributed_executor_backend": "generation.backend",
    "generation_config": "generation.temperature",
    "override_generation_config": "generation.temperature",
    "logprobs_mode": "generation.temperature",
    "seed": "train.seed",
}


def check_passed_through(recipe: Recipe) -> list[str]:
    """One sentence for each option that its upstream lacks."""
    megatron = {
        "megatron/core/model_parallel_config.py": ["ModelParallelConfig"],
        "megatron/core/transformer/transformer_config.py": ["TransformerConfig", "MLATransformerConfig"],
    }
    vllm = {"vllm/engine/arg_utils.py": ["EngineArgs"]}
    return [
        *_check("model.megatron", recipe.model.megatron, "megatron-core", megatron, MEGATRON_DECIDED_BY),
        *_check("generation.vllm", recipe.generation.vllm, "vllm", vllm, VLLM_DECIDED_BY),
    ]


def _check(
    block: str, options: dict[str, Any], package: str, classes: dict[str, list[str]], decided_by: dict[str, str]
) -> list[str]:
    """`classes` names the dataclasses of its options, by the file that they are in."""
    if not options:
        return []
    known = set()
    for file, class_names in classes.items():
        known.update(_fields(package, file, class_names))
    problems = []
    for name in options:
        if name in decided_by:
            problems.append(f"{block}.{name} is decided by {decided_by[name]}: set that instead.")
        elif name not in known:
            problems.append(f"{block}.{name} is not an option of {package}.{nearest(name, known)}")
    return problems


def _fields(package: str, file: str, class_names: list[str]) -> list[str]:
    """The fields of dataclasses, read from their source: importing them takes ten seconds."""
    source = Path(str(distribution(package).locate_file(file)))
    module = ast.parse(source.read_bytes())
    fields = []
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name in class_names:
            annotated = [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]
            fields += [ast.unparse(statement.target) for statement in annotated]
    return fields
