"""Which of the generator's layouts a model and a cluster allow."""

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.shape import Shape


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
    _check_groups_stay_on_a_node(recipe, "parallel.tensor", recipe.parallel.tensor, first_device=0)
    first_generator_device = recipe.devices - devices
    _check_groups_stay_on_a_node(
        recipe, "generation.tensor_parallel", generation.tensor_parallel, first_generator_device
    )
    heads = shape.by_tensor.get("num_attention_heads", 0)
    if heads % generation.tensor_parallel:
        raise InputError(f"generation.tensor_parallel must divide num_attention_heads, {heads}.")


def _check_groups_stay_on_a_node(recipe: Recipe, key: str, size: int, first_device: int) -> None:
    per_node = recipe.cluster.devices_per_node
    is_aligned = per_node % size == 0 and first_device % size == 0
    if recipe.cluster.nodes > 1 and not is_aligned:
        raise InputError(f"{key} is {size}, which would split a group between nodes of {per_node} devices.")
