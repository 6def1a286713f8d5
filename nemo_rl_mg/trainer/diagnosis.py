"""Says when a run can't learn, and which key to change."""

import logging
from collections import Counter

from nemo_rl_mg.algorithms.advantages import are_equal
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.rollout.samples import Sample

log = logging.getLogger(__name__)

STEPS_IN_A_ROW = 2  # one small step may show any of these by chance
CUT_OFF_SHARE = 0.9


class Diagnosis:
    """Each finding is said once."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self._steps_in_a_row: Counter[str] = Counter()  # by finding
        self._said: set[str] = set()

    def observe(self, step: int, samples: list[Sample], batch: Batch) -> None:
        findings = self._findings(samples, batch)
        self._steps_in_a_row = Counter({name: self._steps_in_a_row[name] + 1 for name in findings})
        for name, message in findings.items():
            is_lasting = self._steps_in_a_row[name] >= min(STEPS_IN_A_ROW, self._recipe.train.steps)
            if is_lasting and name not in self._said:
                self._said.add(name)
                log.warning("At step %d, %s", step, message)

    def _findings(self, samples: list[Sample], batch: Batch) -> dict[str, str]:
        findings = {}
        cut_off = [sample for sample in samples if not sample.finished]
        if len(cut_off) >= CUT_OFF_SHARE * len(samples):
            findings["cut off"] = (
                f"{len(cut_off)} of {len(samples)} samples were cut off before their end. "
                f"Unless that is meant, raise {self._limits_of(cut_off[0])}."
            )
        if "advantages" not in batch or not self._recipe.has_rewards:
            return findings

        rewards = batch["rewards"].tolist()
        if are_equal(rewards):
            findings["one reward"] = (
                f"every sample has the reward {rewards[0]:g}, so the reward teaches nothing. Check `reward` with "
                "`nemo-rl-mg audit`. If it is right, data.train is too hard or too easy for this model."
            )
        elif not batch["advantages"].any():
            findings["no advantage"] = f"every advantage is zero, so the policy does not learn. {self._remedy()}"
        return findings

    def _limits_of(self, sample: Sample) -> str:
        source = sample.prompt.example.source
        own = self._recipe.data.sources.get(source) if source else None
        key = f"data.sources.{source}.max_new_tokens" if own and own.max_new_tokens else "generation.max_new_tokens"
        if self._recipe.task_of(source if own else None).environment:
            return f"{key} or environment.max_turns"
        return key

    def _remedy(self) -> str:
        generation = self._recipe.generation
        if self._recipe.algorithm.advantage != "group":
            return "Check algorithm.advantage."
        if generation.samples_per_prompt == 1:
            return "A group of one has nothing to compare: raise generation.samples_per_prompt."
        return (
            "Each group's samples have the same reward: raise generation.temperature or "
            "generation.samples_per_prompt, or set algorithm.dynamic_sampling=true."
        )
