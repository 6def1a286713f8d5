"""What an episode of several turns talks to."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from nemo_rl_mg import plugins
from nemo_rl_mg.config import schema
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.messages import Messages
from nemo_rl_mg.data.tools import Tools, read_tools
from nemo_rl_mg.errors import InputError

BUILT_IN = {"openenv": "nemo_rl_mg.rollout.openenv:OpenEnv"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    text: str
    tool_calls: list[ToolCall]
    content: str = field(default="", compare=False)  # the text without its thinking and its calls


@dataclass(frozen=True)
class Feedback:
    """With no messages, the episode ends. Rewards add up, with those of the recipe's reward functions."""

    messages: Messages = field(default_factory=list)
    reward: float = 0.0


class Environment(Protocol):
    """Each episode has one of its own. Any method may be async. It may also have:

    tools             functions or JSON schemas, which the chat template describes to the model. `reset` may set them.
    on_limit(reply)   gives a reward, or None, when the episode has run out of tokens or turns.
    close()           is called last, however the episode ends.
    """

    def reset(self, row: dict[str, Any], messages: Messages) -> Messages | None:
        """Begin, for this row of the data. Returns the first messages, or None to keep these."""

    def step(self, reply: Reply) -> Feedback: ...


def load_environment(settings: schema.Environment) -> type[Environment]:
    name = settings.name
    assert name is not None
    environment_class: Any = plugins.load(BUILT_IN.get(name, name), "environment.name")
    if not all(callable(getattr(environment_class, method, None)) for method in ("reset", "step")):
        raise InputError(f"environment.name: {name} needs the methods reset and step.")
    try:
        inspect.signature(environment_class).bind(**settings.options)
    except TypeError as error:
        raise InputError(f"environment.options don't suit {name}: {error}.") from error
    return environment_class


def tools_of(environment: object, example: Example) -> Tools | None:
    """Those of the class or the instance, or else those in the row's column `tools`."""
    tools = getattr(environment, "tools", None)
    if isinstance(tools, list | tuple):
        return read_tools(tools)
    with suppress(InputError):  # the column may hold something else, such as names, for the environment to read
        return read_tools(example.tools)
    return None
