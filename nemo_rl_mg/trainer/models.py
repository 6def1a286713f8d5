"""A run's models, and what each adds to a batch before the update."""

from dataclasses import dataclass

from nemo_rl_mg.algorithms.updates import needs_old_pass
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.policy.handle import Policy


@dataclass(frozen=True)
class Models:
    policy: Policy
    critic: Policy | None = None
    teacher: Policy | None = None

    @property
    def trained(self) -> dict[str, Policy]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def annotate(self, batch: Batch) -> Batch:
        algorithm, logprobs, fields = self.policy.recipe.algorithm, self.policy.logprobs, {}
        if needs_old_pass(self.policy.recipe):
            fields["old_logprobs"] = logprobs(batch)
        if algorithm.kl_in_reward:
            fields["old_unfiltered"] = logprobs(batch, unfiltered=True)
        if algorithm.kl_coef:
            fields["reference_logprobs"] = logprobs(batch, reference=True)
        if self.critic:
            fields["values"] = self.critic.scores(batch).values
        return self.with_teachers_choices(batch.with_token_fields(**fields))

    def with_teachers_choices(self, batch: Batch) -> Batch:
        if not self.teacher:
            return batch
        size = min(self.policy.shape.vocab_size, self.teacher.shape.vocab_size)  # any more rows are padding
        count = min(self.policy.recipe.algorithm.distill_top_k, size)
        scores = self.teacher.scores(batch, top_logprobs=count, vocab_size=size, kept_ids=None)
        assert scores.top_ids is not None and scores.top_logprobs is not None
        return batch.with_token_fields(top_ids=scores.top_ids.int(), teacher_logprobs=scores.top_logprobs)
