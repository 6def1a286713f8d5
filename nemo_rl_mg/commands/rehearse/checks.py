"""The rehearsal: each check builds on those before it, and the first failure ends it."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from nemo_rl_mg import trainer
from nemo_rl_mg.commands.audit import audit_prompts, show, spread_prompts
from nemo_rl_mg.commands.rehearse import divergence, oracle
from nemo_rl_mg.commands.rehearse.machine import CANNOT_CHECK, Machine
from nemo_rl_mg.commands.rehearse.shrinking import small_config, small_recipe
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.config.schema import Cluster
from nemo_rl_mg.errors import InputError, RunError, printable
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import config_of
from nemo_rl_mg.models.families import tested_families
from nemo_rl_mg.models.layout import describe
from nemo_rl_mg.models.random_weights import write_random_model
from nemo_rl_mg.resolve.memory.plan import make_plan
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.trainer.directory import read_metrics
from nemo_rl_mg.trainer.inputs import read_inputs

# For each dtype, the most by which log-probs may differ: on average, and at any one token.
MEAN_GAP = {"float32": 1e-3, "bfloat16": 0.04}
WORST_GAP = {"float32": 1e-3, "bfloat16": 1.0}
AUDITED_ROWS = 16


class Rehearsal:
    def __init__(self, recipe: Recipe, device: str = "cpu") -> None:
        self._recipe = recipe
        self._machine = Machine(device)
        self._folder = Path(tempfile.mkdtemp(prefix="rehearsal-"))
        self._run = self._folder / "run"
        self._rows: dict[str, str] = {}  # of the printed table, by check
        self._notes: list[str] = []

    def perform(self) -> Exception | None:
        """Returns the failure. Its files are kept if workers have written logs."""
        checks: dict[str, Callable[[], str]] = {
            "layout": self._layout,
            "memory": self._memory,
            "data": self._data,
            "reward": self._reward,
            "train, save, export": self._first_step,
            "resume, sync, train": self._second_step,
            "log-probs": self._logprobs,
        }
        self._rows = {name: f"-     {name}" for name in checks}
        failure = None
        try:
            with self._machine.set_up():
                for name, check in checks.items():
                    try:
                        self._rows[name] = f"pass  {name:21}{check()}"
                    except (InputError, RunError) as error:
                        self._rows[name] = f"FAIL  {name:21}{str(error).splitlines()[0]}"
                        failure = error
                        break
        finally:
            if not (failure and (self._run / "logs").exists()):
                shutil.rmtree(self._folder)
        return failure

    def __str__(self) -> str:
        return "\n".join(["", *self._rows.values(), "", *self._notes, CANNOT_CHECK[self._machine.device]])

    def _layout(self) -> str:
        self._machine.devices()  # there may be none
        self._resolved = resolve(self._recipe, here=False)
        return describe(self._recipe)

    def _memory(self) -> str:
        plan = make_plan(self._resolved)
        # The default is only a guess at the hosts, so a recipe that does not give their size is told, and goes on.
        knows_hosts = self._recipe.cluster.host_memory_gib != Cluster().host_memory_gib
        if not plan.fits_devices or (knows_hosts and not plan.fits_hosts):
            raise InputError(f"{plan.verdict()} `plan` says what would.")
        return plan.verdict()

    def _data(self) -> str:
        for seed, role in enumerate(self._recipe.roles):
            model = recipe_of(role, self._recipe).model
            config = config_of(model)
            if not config.family.is_tested:
                only = "A rehearsal shrinks only" if self._machine.has_gpus else "A CPU runs only"
                raise InputError(f"{model.name} can't be rehearsed. {only} {', '.join(tested_families())}.")
            small = small_config(config.text, self._machine)
            write_random_model(self._folder / role, small, hub.side_files(model.name), seed)
        self._small, unchecked = small_recipe(self._recipe, self._folder, self._machine)
        self._inputs = inputs = read_inputs(resolve(self._small))
        prompt = inputs.train.draw(0)
        text = inputs.chat.tokenizer.decode(prompt.ids.tolist())
        shown = map(printable, text.split("\n"))
        self._notes = [f"The first prompt, of {len(prompt.ids)} tokens:", *(f"  | {line}" for line in shown), ""]
        self._notes += [f"Not checked: {what}." for what in unchecked]
        answer = inputs.chat.decode(prompt.turns[0]) if prompt.turns else prompt.example.answer
        return f"{len(inputs.train.dataset):,} rows. The first answer is {answer!r:.40}."

    def _reward(self) -> str:
        """A short audit, since a random model would never give a right answer."""
        recipe = resolve(self._small)
        prompts = spread_prompts(self._inputs.train, AUDITED_ROWS) or [self._inputs.train.draw(0)]
        result = audit_prompts(recipe, self._inputs.chat, prompts)
        if not result.rows:
            task = recipe.task_of(prompts[0].example.source)
            if task.is_interactive:
                return f"The {'agent' if task.agent else 'environment'} gives it."
            return "There is none."
        # A reward that errs may be meant to, as one for length is. One that fails would stop the run.
        if result.row_failures:
            raise InputError(result.row_failures[0])
        if result.findings:
            self._notes = [*show.examples(result, most=1), "`nemo-rl-mg audit` tries more rows.", "", *self._notes]
        return show.verdict(result)

    def _first_step(self) -> str:
        trainer.train(self._small, ["train.steps=1"])
        shutil.copytree(self._run / "hf", self._folder / "first")
        resolved = resolve(self._small)
        summary = describe(self._small)
        if self._machine.has_gpus:
            summary += f", {resolved.model.layer_spec} layers in {resolved.model.dtype}"
        if self._recipe.generates:
            self._check_agreement(step=1)
            summary += f", with {resolved.generation.backend}"
        return summary

    def _second_step(self) -> str:
        trainer.train(self._small, ["train.steps=2"])
        if not self._recipe.generates:
            return "There is no generator."
        return f"token_mult_prob_error is {self._check_agreement(step=2):.6f}."

    def _check_agreement(self, step: int) -> float:
        """Returns the largest error so far."""
        error = max(row.get("train/token_mult_prob_error", 1) for row in read_metrics(self._run))
        if not error < 1 + MEAN_GAP[self._small.model.dtype]:
            where = divergence.explain(self._small, step)
            raise RunError(f"The trainer and the generator disagree: token_mult_prob_error is {error:.4f}. {where}")
        return error

    def _logprobs(self) -> str:
        """The second step's samples must come from the first step's export, and not from the initial weights."""
        initial = self._folder / "policy"
        dtype = self._small.model.dtype
        fresh = oracle.compare(self._small, 2, [initial, self._folder / "first"])
        stale = oracle.compare(self._small, 2, [initial, initial])
        tokens = len(fresh.gaps) + fresh.left_out
        if not len(fresh.gaps):
            raise RunError(f"All {tokens} tokens are at the edge of their top-k or top-p set, so none can be compared.")
        mean = fresh.gaps.mean().item()
        worst = fresh.gaps.max().item()
        if not (mean < MEAN_GAP[dtype] and worst < WORST_GAP[dtype]):
            raise RunError(
                f"They are up to {worst:.1e} from those that transformers gets from the export, {mean:.1e} on average."
            )
        moved = stale.gaps.mean().item()
        if not moved > max(2 * mean, MEAN_GAP["float32"]):
            raise RunError("The first step did not change them.")
        summary = f"Within {worst:.6f} of transformers' on the export. The first step moved them by {moved:.2f}."
        if self._recipe.generation.top_k or self._recipe.generation.top_p < 1:
            summary += f" Left out: {fresh.left_out} of {tokens} tokens, at the edge of their top-k or top-p set."
        return summary
