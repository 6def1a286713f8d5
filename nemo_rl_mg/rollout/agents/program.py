"""The agent's own process: it calls the user's function, or becomes the user's command."""

import asyncio
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from nemo_rl_mg import plugins
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.files import writing
from nemo_rl_mg.rollout.agents.jobs import ARGUMENTS, Job

AgentFunction = Callable[..., Any]


def load_function(name: str, options: dict[str, Any]) -> AgentFunction:
    function: AgentFunction = plugins.load(name, "agent.name")
    try:
        inspect.signature(function).bind(**dict.fromkeys(_wanted_arguments(function)) | options)
    except TypeError as error:
        raise InputError(
            f"agent.name: {name} can't be called: {error}. It may name {', '.join(ARGUMENTS)} and agent.options."
        ) from None
    return function


def call_function(function: AgentFunction, job: Job, reward_file: Path) -> None:
    wanted = _wanted_arguments(function)
    _point_clients_away(job)
    if "api_key" not in wanted:  # otherwise the variables are left for its own use, as for a judge
        _point_clients_at_the_endpoint(job)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()  # or every fork would draw the same numbers

    result = function(**{name: job.arguments[name] for name in wanted} | job.options)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    with writing(reward_file):
        reward_file.write_text(json.dumps(result, default=_as_json, skipkeys=True))


def become_command(job: Job, episode_file: Path, reward_file: Path) -> NoReturn:
    assert job.command is not None
    with writing(episode_file):
        episode_file.write_text(json.dumps(job.arguments, default=_as_json))
    os.environ["NEMO_RL_MG_EPISODE_FILE"] = str(episode_file)
    os.environ["NEMO_RL_MG_REWARD_FILE"] = str(reward_file)
    _point_clients_away(job)
    _point_clients_at_the_endpoint(job)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a program would inherit that
    os.execvp(job.command[0], job.command)


def _wanted_arguments(function: AgentFunction) -> list[str]:
    parameters = inspect.signature(function).parameters
    has_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    return [name for name in ARGUMENTS if has_kwargs or name in parameters]


def _point_clients_at_the_endpoint(job: Job) -> None:
    os.environ.pop("ANTHROPIC_AUTH_TOKEN", None)
    os.environ.update(
        OPENAI_BASE_URL=job.arguments["base_url"],
        OPENAI_API_BASE=job.arguments["base_url"],  # LiteLLM's and LangChain's name
        OPENAI_API_KEY=job.api_key,
        OPENAI_MODEL=job.model,
        ANTHROPIC_BASE_URL=job.root_url,
        ANTHROPIC_API_KEY=job.api_key,
        ANTHROPIC_MODEL=job.model,
    )


def _point_clients_away(job: Job) -> None:
    """From a site's proxy, and from OpenAI's servers, to which its agents library would upload every episode."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    exempt = ",".join(filter(None, [exempt, urlsplit(job.root_url).hostname]))
    os.environ.update(no_proxy=exempt, NO_PROXY=exempt)
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")


def _as_json(value: Any) -> object:
    """NumPy's and torch's values have `tolist`."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
