"""A recipe, checked against its model and the machine, with a value in place of each `auto`."""

import logging
from typing import Any

from nemo_rl_mg.compat.bridge import is_installed
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import family_of, tested_families
from nemo_rl_mg.models.layout import check_layout
from nemo_rl_mg.models.shape import Shape

log = logging.getLogger(__name__)


def shape_of(recipe: Recipe) -> Shape:
    config = hub.read_config(recipe.model.name)
    try:
        return family_of(config).shape(config)
    except KeyError as error:
        raise InputError(f"model.name: its config.json has no {error.args[0]}.") from error


def uses_transformer_engine(recipe: Recipe) -> bool:
    return recipe.cluster.device == "cuda" and is_installed("transformer_engine")


def resolve(recipe: Recipe) -> Recipe:
    config = hub.read_config(recipe.model.name)
    is_tested = family_of(config).is_tested
    check_layout(recipe, shape_of(recipe))
    recipe = recipe.but(cluster=recipe.cluster.but(device=_device(recipe)))
    on_gpu = recipe.cluster.device == "cuda"
    if not is_tested and not uses_transformer_engine(recipe):
        raise InputError(
            f"model.name: {config.get('model_type')} models need a GPU and Transformer Engine. "
            f"These run anywhere: {', '.join(tested_families())}."
        )
    if not is_tested:
        log.warning("%s models are untested here. Watch train/token_mult_prob_error.", config.get("model_type"))
    if on_gpu and not uses_transformer_engine(recipe):
        log.warning("Transformer Engine is not installed, so the slower portable layers run. Install the `gpu` extra.")

    def fill(section: Any, **values: Any) -> Any:
        return section.but(**{key: value for key, value in values.items() if getattr(section, key) == "auto"})

    budget = (8192 if on_gpu else 2048) * recipe.parallel.context
    return recipe.but(
        model=fill(recipe.model, dtype="bfloat16" if on_gpu else "float32"),
        generation=fill(recipe.generation, backend="vllm" if on_gpu else "transformers"),
        train=fill(recipe.train, tokens_per_microbatch=budget, packing=is_tested),
    )


def _device(recipe: Recipe) -> str:
    cluster = recipe.cluster
    if cluster.nodes > 1 and cluster.address is None:
        raise InputError(f"cluster.nodes is {cluster.nodes}, which needs the cluster.address of a running Ray cluster.")
    if cluster.device == "cpu" or (cluster.device == "cuda" and cluster.address):
        return cluster.device
    import torch

    gpus = torch.cuda.device_count()
    if gpus == 0 and cluster.device == "auto":
        return "cpu"
    if gpus < cluster.devices_per_node and not cluster.address:
        raise InputError(
            f"The recipe needs {cluster.devices_per_node} GPUs (cluster.device and cluster.devices_per_node), "
            f"but this machine has {gpus}."
        )
    return "cuda"
