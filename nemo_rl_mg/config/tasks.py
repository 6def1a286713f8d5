"""How a row's episodes are run and scored: as the recipe says, with whatever its data source has of its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl_mg.config.schema import Agent, DataSource, Environment, Reward

if TYPE_CHECKING:
    from nemo_rl_mg.config.recipe import Recipe


@dataclass(frozen=True)
class Task:
    """With neither an agent nor an environment, an episode is one reply."""

    agent: Agent | None
    environment: Environment | None
    rewards: list[Reward]
    max_new_tokens: int

    @property
    def is_interactive(self) -> bool:
        return bool(self.agent or self.environment)

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards) or self.is_interactive

    @property
    def needs_answer(self) -> bool:
        """A reward for only some sources leaves the other rows free to have none."""
        return any(reward.function == "math" and not reward.sources for reward in self.rewards)


def as_rewards(written: str | list[str | Reward] | None) -> list[Reward]:
    if written is None:
        return []
    if isinstance(written, str):
        return [Reward(function=written)]
    return [Reward(function=reward) if isinstance(reward, str) else reward for reward in written]


def task_of(recipe: "Recipe", source: str | None) -> Task:
    own = recipe.data.sources.get(source or "") or DataSource()
    if own.agent or own.environment:
        agent, environment = own.agent, own.environment
    else:
        agent, environment = recipe.agent, recipe.environment
    return Task(
        agent=agent if agent and agent.is_set else None,
        environment=environment if environment and environment.name else None,
        rewards=as_rewards(recipe.reward if own.reward == "inherit" else own.reward),
        max_new_tokens=own.max_new_tokens or recipe.generation.max_new_tokens,
    )


def check_tasks(recipe: "Recipe") -> None:
    """Raises ValueError, as pydantic's validators do."""
    for source in (None, *recipe.data.sources):
        section = "" if source is None else f"data.sources.{source}."
        task = task_of(recipe, source)
        if task.agent and task.environment:
            raise ValueError(f"{section}agent and {section}environment.name can't both be set.")
        if task.agent and task.agent.name and task.agent.command:
            raise ValueError(f"{section}agent takes a name or a command, not both.")
        if task.agent and task.agent.command and task.agent.options:
            raise ValueError(f"{section}agent.options are for a function. Put a command's among its arguments.")
        if task.is_interactive and not recipe.data.chat_template:
            key = "agent" if task.agent else "environment.name"
            raise ValueError(f"{section}{key} needs data.chat_template.")
        if task.agent and not recipe.generates:
            raise ValueError(f"{section}agent can't be set for sft, which samples nothing.")
        if task.max_new_tokens > recipe.generation.max_new_tokens:
            raise ValueError(
                f"{section}max_new_tokens must be at most generation.max_new_tokens, "
                f"{recipe.generation.max_new_tokens}, which sizes the engines."
            )
