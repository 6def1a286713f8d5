"""Scoring outside a run, which `audit` and `rescore` share. It needs the tokenizer, but no weights, Ray or GPU."""

import asyncio
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompts
from nemo_rl_mg.errors import printable
from nemo_rl_mg.resolve.recipe import longest_prompt
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.scoring import Scorer
from nemo_rl_mg.trainer.inputs import prompts_of

ScoreGroups = Callable[[list[list[Sample]]], None]  # gives each sample its reward. A group has one prompt.

SHOWN_CHARACTERS = 100


def read_prompts(recipe: ResolvedRecipe, chat: Chat, split: str) -> Prompts:
    return prompts_of(Dataset(recipe, split), chat, recipe, longest_prompt(recipe))


@contextmanager
def scoring(recipe: ResolvedRecipe, chat: Chat) -> Iterator[ScoreGroups]:
    """What the functions print goes to a temporary file, which is kept unless it is empty."""
    with tempfile.NamedTemporaryFile(prefix="rewards-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    try:
        with asyncio.Runner() as runner, RewardPool.of(recipe, log) as pool:
            scorer = Scorer(recipe, chat, pool)

            async def score(groups: list[list[Sample]]) -> None:
                tasks = [recipe.task_of(group[0].prompt.example.source) for group in groups]
                await asyncio.gather(*map(scorer.add_rewards, groups, tasks))

            yield lambda groups: runner.run(score([group for group in groups if group]))
    finally:
        if log.stat().st_size:
            print(f"What the reward printed is in {log}", file=sys.stderr)
        else:
            log.unlink()


def quoted(value: object) -> str:
    """On one short line. Both ends of a long text are kept, since an answer comes last."""
    text = str(value)
    if len(text) > SHOWN_CHARACTERS:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return f'"{printable(text)}"'


def shown_reward(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.4g}"
