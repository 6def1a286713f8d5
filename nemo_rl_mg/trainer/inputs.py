"""All that a run reads, checked before any worker starts."""

import itertools
import json
import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

from nemo_rl_mg import plugins
from nemo_rl_mg.compat import bridge, gpu_packages
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.config.algorithm import BUILT_IN
from nemo_rl_mg.config.roles import error_context
from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.launch import build_kernels
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.resolve.recipe import longest_prompt, resolve_roles
from nemo_rl_mg.rollout.environment import Environment, load_environment, tools_of
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.saved import check_saved_rollouts
from nemo_rl_mg.tracking.trackers import check_trackers
from nemo_rl_mg.trainer.checkpoints import Checkpoint
from nemo_rl_mg.trainer.starting import identity_of, read_start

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
    start: Checkpoint | None = None  # of another run


def read_inputs(recipe: ResolvedRecipe, here: bool = True) -> Inputs:
    """The cheapest checks come first, and those that download or compile last. `here` is as in `resolve`."""
    check_trackers(recipe)
    roles = resolve_roles(recipe, here)
    _check_algorithm(recipe)
    longest_prompt(recipe)
    _check_tasks(recipe)
    train_rows = Dataset(recipe, "train")
    validation_rows = Dataset(recipe, "validation") if recipe.data.files("validation") else None

    chat = load_chat(recipe)
    if recipe.data.chat_template and (recipe.generation.tool_parser or recipe.generation.reasoning_parser):
        ReplyReader(chat, recipe.generation)  # which checks the parsers that the recipe names
    train = prompts_of(train_rows, chat, recipe, longest_prompt(recipe))
    train.draw(0)
    for _ in itertools.islice(train, TOKENISED_AT_START):  # so that most mistakes show now
        pass
    validation = [] if validation_rows is None else validation_prompts(validation_rows, chat, recipe)

    prepare_models(roles, chat)
    identity = _identity(roles, train_rows)
    start = None
    if recipe.train.start_from:
        start = read_start(recipe, identity)
        identity["train.start_from"] = identity_of(start)
    if recipe.train.from_rollouts:
        check_saved_rollouts(recipe)
        validation = []  # which would need a generator
    elif recipe.generates:
        build_kernels(recipe)
    return Inputs(roles, chat, train, validation, identity, start)


def validation_prompts(rows: Dataset, chat: Chat, recipe: ResolvedRecipe) -> list[Prompt]:
    longest = longest_prompt(recipe)
    most = recipe.validation.max_prompts
    prompts = list(itertools.islice(prompts_of(rows, chat, recipe, longest), most))
    if not prompts:
        raise InputError(f"data.validation: no prompt fits in data.max_prompt_tokens, {longest}.")
    rows_read = prompts[-1].position + 1 if len(prompts) == most else len(rows)
    if rows_read > len(prompts):
        log.warning(
            "data.validation: %d prompts of more than %d tokens are dropped.", rows_read - len(prompts), longest
        )
    return prompts


def prepare_models(roles: dict[Role, ResolvedRecipe], chat: Chat) -> None:
    """Fetch here, once, what every rank would otherwise fetch for itself."""
    bridge.fetch()
    if roles["policy"].cluster.device == "cuda":
        gpu_packages.fetch_fla()
    for role, recipe in roles.items():
        if role == "policy":
            continue
        with error_context(role):
            own_chat = load_chat(recipe.replace(data=Data(chat_template=False)))
            if not chat.is_understood_by(own_chat):
                raise InputError("model.name: its tokenizer gives other ids than the policy's.")


def prompts_of(rows: Dataset, chat: Chat, recipe: ResolvedRecipe, longest: int) -> Prompts:
    """Each with the tools of its environment."""

    @cache
    def environment_of(source: str | None) -> type[Environment] | None:
        settings = recipe.task_of(source).environment
        return load_environment(settings) if settings else None

    def tools_for(example: Example) -> Tools | None:
        environment_class = environment_of(example.source)
        return tools_of(environment_class, example) if environment_class else None

    return Prompts(rows, chat, recipe, longest, tools_for)


def _check_tasks(recipe: ResolvedRecipe) -> None:
    for source in (None, *recipe.data.sources):
        task = recipe.task_of(source)
        if task.environment:
            load_environment(task.environment)
        inherits_reward = source is None or recipe.data.sources[source].reward == "inherit"
        if task.is_interactive and inherits_reward and recipe.reward == "math":
            key = "reward" if source is None else f"data.sources.{source}.reward"
            log.warning(
                "The default reward, math, is added to the %s's. Set %s=null to leave it out, or [math] to keep it.",
                "agent" if task.agent else "environment",
                key,
            )


def _check_algorithm(recipe: ResolvedRecipe) -> None:
    if recipe.algorithm.critic_warmup_steps >= recipe.train.steps:
        log.warning("algorithm.critic_warmup_steps takes all of train.steps, so the policy will not change.")
    for key, built_in_names in BUILT_IN.items():
        name = getattr(recipe.algorithm, key)
        if name not in built_in_names:
            plugins.load(name, f"algorithm.{key}")


def _identity(roles: dict[Role, ResolvedRecipe], train_rows: Dataset) -> dict[str, Any]:
    """By the recipe's keys. Checkpoints store it, so its keys and their wording are part of their format."""
    recipe = roles["policy"]
    identity = {
        "data.train": f"{len(train_rows)} rows with the fingerprint {train_rows.fingerprint()}",
        "algorithm.name": recipe.algorithm.name,
        "train.updates_per_step": recipe.train.updates_per_step,
        "train.seed": recipe.train.seed,
    }
    for role, own_recipe in roles.items():
        section = "model" if role == "policy" else f"{role}.model"
        model = own_recipe.model
        adapters = None
        if model.lora:
            adapters = f"rank {model.lora.rank}, scale {model.lora.scale:g}, on {', '.join(sorted(model.lora.targets))}"
        with error_context(role):
            Source(model, own_recipe.has_mtp).check()
            identity[f"{section}.name"] = hub.identity(model.name)
        identity[f"{section}.freeze_router"] = model.freeze_router
        identity[f"{section}.lora"] = adapters
    if not recipe.data.shuffle:
        identity["data.shuffle"] = False
    if train_rows.weights:
        identity["data.sources"] = f"the weights {json.dumps(train_rows.weights, sort_keys=True)}"
    if recipe.model.train_mtp:
        identity["model.train_mtp"] = True
    return identity
