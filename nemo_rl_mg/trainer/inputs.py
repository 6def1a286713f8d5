"""All that a run reads, checked before any worker starts."""

import itertools
import logging
from dataclasses import dataclass
from typing import Any

from nemo_rl_mg import plugins
from nemo_rl_mg.compat import bridge, gpu_packages, vllm_kernels
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.config.algorithm import BUILT_IN
from nemo_rl_mg.config.roles import error_context
from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.resolve.recipe import longest_prompt, resolve_roles
from nemo_rl_mg.rollout.episodes import load_environment
from nemo_rl_mg.tracking.trackers import check_trackers

log = logging.getLogger(__name__)

TOKENISED_AT_START = 1000


@dataclass(frozen=True)
class Inputs:
    roles: dict[Role, ResolvedRecipe]
    chat: Chat
    train: Prompts
    validation: list[Prompt]
    # What a checkpoint would lose its meaning without. Files count by their contents, so that they may move.
    identity: dict[str, Any]


def read_inputs(recipe: ResolvedRecipe, here: bool = True) -> Inputs:
    check_trackers(recipe)
    roles = resolve_roles(recipe, here)
    if recipe.algorithm.critic_warmup_steps >= recipe.train.steps:
        log.warning("algorithm.critic_warmup_steps takes all of train.steps, so the policy will not change.")
    for key, names in BUILT_IN.items():
        if (name := getattr(recipe.algorithm, key)) not in names:
            plugins.load(name, f"algorithm.{key}")
    longest, tools = longest_prompt(recipe), getattr(load_environment(recipe), "tools", None)
    datasets = [Dataset(recipe, split) for split in ("train", "validation") if getattr(recipe.data, split)]
    chat = Chat(hub.fetch(recipe.model.name), recipe.data)
    train, *held_out = (Prompts(dataset, chat, recipe, longest, tools) for dataset in datasets)
    train.draw(0)
    for _ in itertools.islice(train, TOKENISED_AT_START):  # so that most mistakes show now
        pass
    validation = list(itertools.islice(itertools.chain(*held_out), recipe.validation.max_prompts))
    if held_out and not validation:
        raise InputError(f"data.validation: no prompt fits in data.max_prompt_tokens, {longest}.")
    is_cut = len(validation) == recipe.validation.max_prompts
    if held_out and (
        dropped := (validation[-1].position + 1 if is_cut else len(held_out[0].dataset)) - len(validation)
    ):
        log.warning("data.validation: %d prompts of more than %d tokens are dropped.", dropped, longest)

    bridge.fetch()
    if recipe.cluster.device == "cuda":
        gpu_packages.fetch_fla()
    if (
        recipe.generates
        and recipe.generation.backend == "vllm"
        and recipe.cluster.device == "cpu"
        and not vllm_kernels.library_path().exists()
    ):
        log.info("Compiling vLLM's CPU kernels, which takes about 5 minutes, once.")
        vllm_kernels.build()
    identity = {
        "data.train": f"{len(train.dataset)} rows with the fingerprint {train.dataset.fingerprint()}",
        "algorithm.name": recipe.algorithm.name,
        "train.updates_per_step": recipe.train.updates_per_step,
        "train.seed": recipe.train.seed,
    }
    for role, own in roles.items():
        with error_context(role):
            identity |= _checked_model(own, chat, "model" if role == "policy" else f"{role}.model")
    return Inputs(roles, chat, train, validation, identity)


def _checked_model(recipe: ResolvedRecipe, chat: Chat, section: str) -> dict[str, Any]:
    """Its part of the identity."""
    name, lora = recipe.model.name, recipe.model.lora
    if section != "model" and not chat.is_understood_by(Chat(hub.fetch(name), Data(chat_template=False))):
        raise InputError("model.name: its tokenizer gives other ids than the policy's.")
    return {
        f"{section}.name": hub.identity(name),
        f"{section}.freeze_router": recipe.model.freeze_router,
        f"{section}.lora": lora and f"rank {lora.rank}, scale {lora.scale:g}, on {', '.join(sorted(lora.targets))}",
    }
