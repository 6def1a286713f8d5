"""Rollouts in which a script stands in for the model, since no small one calls tools. All else is real, but for Ray."""

import asyncio
import inspect
import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.config.resolved import ResolvedScoring
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.agents.episodes import Agents
from nemo_rl_mg.rollout.agents.launcher import Launcher
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.scheduler import RolloutScheduler
from nemo_rl_mg.trainer.inputs import prompts_of

LONGEST_PROMPT = 2000


class ScriptedEngines:
    """`script(context, request)` gives a reply's text, which may be awaited. A reply starts with `first_ids`."""

    running_since = 0

    def __init__(self, chat, script, first_ids=()):
        self.chat, self.script, self.first_ids = chat, script, first_ids
        self.calls = []  # each prompt's ids, and the reply's
        self.cancelled = 0

    @contextmanager
    def reserve(self, tokens):
        yield self.complete

    async def complete(self, request):
        tokenizer = self.chat.tokenizer
        text = self.script(tokenizer.decode(request.prompt.tolist()), request)
        try:
            text = await text if inspect.isawaitable(text) else text
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        ids = [*self.first_ids, *tokenizer.encode(text[: min(ends, default=None)], add_special_tokens=False)]
        if not (ends or (ids and ids[-1] in self.chat.stop_ids)):
            ids.append(tokenizer.eos_token_id)
        finished = len(ids) <= request.max_new_tokens
        ids = np.array(ids[: request.max_new_tokens], np.int32)
        self.calls.append((request.prompt.tolist(), ids.tolist()))
        return Completion(request.id, ids, -np.ones(len(ids), np.float32), finished, versions=0 * ids)


@contextmanager
def scene(folder, rows, script, *overrides, first_ids=(), nodes=1, **sections):
    """`folder` has the tokenizer. A row may be just its prompt."""
    rows = [{"prompt": row, "answer": 42} if isinstance(row, str) else row for row in rows]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"train": str(folder / "rows.jsonl")} | sections.pop("data", {})
    recipe = load_recipe({"model": {"name": "a/b"}, "data": data, **sections}, overrides)
    recipe = recipe.replace(scoring=ResolvedScoring(**recipe.scoring.model_dump() | {"workers": 1}))
    chat = Chat(folder, recipe.data, recipe.generation.stop_strings)
    engines = ScriptedEngines(chat, script, first_ids)
    prompts = prompts_of(Dataset(recipe, "train"), chat, recipe, LONGEST_PROMPT)
    with ExitStack() as exits:
        rewards = exits.enter_context(RewardPool.of(recipe, folder / "rewards.log"))
        agents = _start_agents(recipe, folder, nodes, exits)
        episodes = Episodes(recipe, chat, rewards, engines, LONGEST_PROMPT, agents)
        runner = exits.enter_context(asyncio.Runner())

        async def roll_out_all():
            return await asyncio.gather(*(episodes.roll_out_group(prompt) for prompt in prompts))

        yield SimpleNamespace(
            recipe=recipe,
            chat=chat,
            engines=engines,
            prompts=prompts,
            episodes=episodes,
            scheduler=RolloutScheduler(recipe, episodes, prompts, 0),
            run=runner.run,
            roll_out=lambda: [sample for group in runner.run(roll_out_all()) for sample in group],
        )


def _start_agents(recipe, folder, nodes, exits):
    agents = [task.agent for task in recipe.tasks if task.agent]
    if not agents:
        return None
    from nemo_rl_mg.rollout.endpoint.server import EndpointServer

    functions = [(agent.name, agent.options) for agent in agents if agent.name]
    commands = [agent.command for agent in agents if agent.command]
    launchers = [Launcher(functions, commands, folder / f"agents-{node}.log") for node in range(nodes)]
    for launcher in launchers:
        exits.callback(launcher.close)
        asyncio.run(launcher.start())
    endpoint = exits.enter_context(EndpointServer(recipe.endpoint))
    return Agents(endpoint, [launcher.run for launcher in launchers], recipe.cluster.agents_per_node)


def trained_calls(samples):
    """What the trainer will see: each trained stretch, with all the tokens before it."""
    return [
        (branch.tokens[:start].tolist(), branch.tokens[start : start + len(completion.ids)].tolist())
        for sample in samples
        for branch in sample.branches
        for start, completion in zip(branch.starts, branch.completions, strict=True)
    ]
