"""Which of the generator's layouts a model and a cluster allow."""

from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.config.schema import Generation
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.shape import Shape

# vLLM's options that would set one stage's scheduler apart from another's. Only the last stage drafts, for example.
NOT_WITH_STAGES = (
    "async_scheduling",
    "speculative_config",
    "spec_method",
    "spec_model",
    "spec_tokens",
    "kv_transfer_config",
    "kv_offloading_size",
)


def check_generator_layout(recipe: Recipe, shape: Shape) -> None:
    generation = recipe.generation
    devices = recipe.generator_devices
    if devices % generation.replica_devices:
        raise InputError(
            f"generation.tensor_parallel × pipeline_parallel × data_parallel is {generation.replica_devices}, which "
            f"does not divide the generator's {devices} devices."
        )
    if not shape.experts and (generation.data_parallel > 1 or generation.expert_parallel):
        raise InputError(
            "generation.data_parallel and expert_parallel are for MoE models. Spare devices make replicas."
        )
    _check_tensor_groups_stay_on_a_node(recipe)
    heads = shape.by_tensor.get("num_attention_heads", 0)
    if heads % generation.tensor_parallel:
        raise InputError(f"generation.tensor_parallel must divide num_attention_heads, {heads}.")
    if generation.pipeline_parallel > shape.layers:
        raise InputError(f"generation.pipeline_parallel must be at most the model's {shape.layers} layers.")
    if shape.experts:
        _check_experts(generation, shape)


def check_generator_stages(recipe: ResolvedRecipe) -> None:
    generation = recipe.generation
    if generation.pipeline_parallel == 1:
        return
    if generation.backend != "vllm":
        raise InputError("generation.pipeline_parallel needs generation.backend=vllm.")
    for option in NOT_WITH_STAGES:
        if generation.vllm.get(option):
            raise InputError(f"generation.vllm.{option} can't be used with generation.pipeline_parallel.")


def _check_experts(generation: Generation, shape: Shape) -> None:
    """A stage's experts are spread over its devices in all of the replica's pipelines: whole, or else in slices."""
    devices = generation.tensor_parallel * generation.data_parallel
    spread = f"generation.tensor_parallel × data_parallel is {devices}"
    if generation.expert_parallel:
        if devices > shape.experts:
            raise InputError(
                f"{spread}, so generation.expert_parallel would leave some of them none of the model's "
                f"{shape.experts} experts."
            )
        return
    width = shape.by_expert_tensor.get("moe_intermediate_size", 0)
    if width % devices:
        raise InputError(
            f"{spread}, which does not divide moe_intermediate_size, {width}. Set generation.expert_parallel=true."
        )


def _check_tensor_groups_stay_on_a_node(recipe: Recipe) -> None:
    """Devices are numbered node by node. The trainer has the first ones, and the generator the last."""
    per_node = recipe.cluster.devices_per_node
    first_generator_device = recipe.devices - recipe.generator_devices

    tensor = recipe.parallel.tensor
    if _is_any_group_split(range(recipe.trainer_ranks), tensor, per_node):
        raise InputError(f"parallel.tensor is {tensor}, which would split a group between nodes of {per_node} devices.")

    tensor = recipe.generation.tensor_parallel
    if _is_any_group_split(range(first_generator_device, recipe.devices), tensor, per_node):
        raise InputError(
            f"generation.tensor_parallel is {tensor}, which would split a group between nodes of {per_node} devices. "
            f"Take one that divides {per_node}. generation.pipeline_parallel and data_parallel may span nodes."
        )


def _is_any_group_split(devices: range, size: int, per_node: int) -> bool:
    """With nodes of 6, devices 4 to 11 in groups of 4 are: the group from 4 to 7 has devices of both nodes."""
    return any(first // per_node != (first + size - 1) // per_node for first in devices[::size])
