"""A run's models, and what each adds to a batch before the update."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from nemo_rl_mg.algorithms.updates import needs_old_pass
from nemo_rl_mg.batch import Batch, Field
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.config.roles import error_context
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.tracking.terminal import Terminal


@dataclass(frozen=True)
class Models:
    policy: Policy
    critic: Policy | None = None
    teacher: Policy | None = None

    @property
    def trained(self) -> dict[str, Policy]:
        if self.critic:
            return {"policy": self.policy, "critic": self.critic}
        return {"policy": self.policy}

    def fields(self, batch: Batch) -> dict[str, Field]:
        """What the loss needs from before the update. Each field costs a forward pass. Plain GRPO needs none."""
        recipe = self.policy.recipe
        fields: dict[str, Field] = {}
        if needs_old_pass(recipe) and recipe.algorithm.kl_in_reward:  # one pass gives both
            scores = self.policy.scores(batch, top_ids=None, unfiltered=True)
            assert scores.unfiltered is not None
            fields |= {"old_logprobs": scores.logprobs, "old_unfiltered": scores.unfiltered}
        elif needs_old_pass(recipe):
            fields["old_logprobs"] = self.policy.logprobs(batch)
        elif recipe.algorithm.kl_in_reward:
            fields["old_unfiltered"] = self.policy.logprobs(batch, unfiltered=True)
        if recipe.algorithm.kl_coef:
            fields["reference_logprobs"] = self.policy.logprobs(batch, reference=True)
        if self.critic:
            fields["values"] = self.critic.values(batch)
        return fields | self.teachers_fields(batch)

    def teachers_fields(self, batch: Batch) -> dict[str, Field]:
        """The tokens that it finds likeliest, and their log-probs."""
        if not self.teacher:
            return {}
        vocab_size = min(self.policy.shape.vocab_size, self.teacher.shape.vocab_size)  # any more rows are padding
        count = min(self.policy.recipe.algorithm.distill_top_k, vocab_size)
        top_ids, logprobs = self.teacher.stored_top_logprobs(batch, count, vocab_size)
        return {"top_ids": top_ids, "teacher_logprobs": logprobs}


@contextmanager
def start_models(cluster: Cluster, recipes: dict[Role, ResolvedRecipe], terminal: Terminal) -> Iterator[Models]:
    with ExitStack() as exits:
        started: dict[Role, Policy] = {}
        for role, recipe in recipes.items():
            setting = f"{recipe.trainer_ranks} × {recipe.cluster.device}, {recipe.model.dtype}"
            if recipe.cluster.device == "cuda":
                setting += f", {recipe.model.layer_spec} layers"
            with terminal.stage(f"Starting the {role} ({setting})"), error_context(role):
                started[role] = exits.enter_context(Policy(recipe, cluster=cluster, role=role))
        yield Models(started["policy"], started.get("critic"), started.get("teacher"))
