"""Where a step's samples come from: the generator, or the data itself."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.inference.protocol import Completion
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.scheduler import Rollouts
from nemo_rl_mg.trainer.engines import Engines
from nemo_rl_mg.trainer.inputs import Inputs

Interrupt = Callable[[], None] | None


class Source(Protocol):
    """`interrupt` is called during a wait, and may raise."""

    @property
    def position(self) -> int:
        """In the stream of prompts, where a resumed run starts."""

    def take(self, step: int, interrupt: Interrupt) -> tuple[list[Sample], dict[str, float]]: ...

    def held_out(self, step: int, interrupt: Interrupt) -> list[list[Sample]]: ...


class Generated:
    def __init__(
        self, recipe: ResolvedRecipe, inputs: Inputs, position: int, engines: Engines, episodes: Episodes
    ) -> None:
        self._engines, self._episodes, self._validation = engines, episodes, inputs.validation
        self._rollouts = Rollouts(recipe, episodes, inputs.train, position)

    @property
    def position(self) -> int:
        return self._rollouts.position

    def take(self, step: int, interrupt: Interrupt) -> tuple[list[Sample], dict[str, float]]:
        samples, metrics = self._engines.run(step - 1, self._rollouts.take(step), interrupt)
        return samples, metrics | {"generator_restarts": self._engines.restarts}

    def held_out(self, step: int, interrupt: Interrupt) -> list[list[Sample]]:
        async def play() -> Any:
            return await asyncio.gather(*(self._episodes.roll_out_group(prompt, step) for prompt in self._validation))

        return list(self._engines.run(step, play(), interrupt))


class Demonstrations:
    def __init__(self, recipe: ResolvedRecipe, inputs: Inputs, position: int) -> None:
        self._count, self._inputs, self.position = recipe.train.prompts_per_step, inputs, position

    def take(self, step: int, interrupt: Interrupt) -> tuple[list[Sample], dict[str, float]]:
        samples, start = [], self.position
        for _ in range(self._count):
            samples.append(_sample(self._inputs.train.draw(self.position)))
            self.position = samples[-1].prompt.position + 1
        dropped = self.position - start - self._count
        return samples, {"dropped_prompts": dropped, "epoch": self.position / len(self._inputs.train.dataset)}

    def held_out(self, step: int, interrupt: Interrupt) -> list[list[Sample]]:
        return [[_sample(prompt)] for prompt in self._inputs.validation]


def _sample(prompt: Prompt) -> Sample:
    sample = Sample(prompt, prompt.ids, finished=True)
    for between, reply in zip([prompt.ids[:0], *prompt.turns[1::2]], prompt.turns[::2], strict=True):
        sample.extend(between, Completion(0, reply, None, finished=True))
    return sample
