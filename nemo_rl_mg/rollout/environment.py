"""What an episode of several turns talks to."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from nemo_rl_mg import plugins
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.data.columns import Messages
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout.tool_calls import ToolCall


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    text: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class Feedback:
    """With no messages, the episode ends. Rewards add up, with those of the recipe's reward functions."""

    messages: Messages = field(default_factory=list)
    reward: float = 0.0


class Environment(Protocol):
    """Each episode has one of its own. Either method may be async.

    The class may have `tools`: functions or JSON schemas, which the model's chat template describes to it.
    """

    def reset(self, row: dict[str, Any], messages: Messages) -> Messages | None:
        """Begin, for this row of the data. Returns the first messages, or None to keep these."""

    def step(self, reply: Reply) -> Feedback: ...


def load_environment(recipe: Recipe) -> type[Environment] | None:
    """The class, if the recipe names one."""
    name = recipe.environment.name
    if not name:
        return None
    environment_class: Any = plugins.load(name, "environment.name")
    if not all(callable(getattr(environment_class, method, None)) for method in ("reset", "step")):
        raise InputError(f"environment.name: {name} needs the methods reset and step.")
    try:
        inspect.signature(environment_class).bind(**recipe.environment.options)
    except TypeError as error:
        raise InputError(f"environment.options don't suit {name}: {error}.") from error
    return environment_class


async def call_within(seconds: float | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """A plain function gets a thread, which is left behind if it never returns."""
    result: Future[Any] = Future()

    def work() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(function(*arguments))
        except (SystemExit, StopIteration) as error:  # the one would end the event loop, and the other can't be awaited
            result.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            result.set_exception(error)

    async with asyncio.timeout(seconds):
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(result)
