"""The rehearsal: each check builds on those before it, and the first failure ends it."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from nemo_rl_mg import trainer
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.roles import recipe_of
from nemo_rl_mg.errors import InputError, RunError, printable
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import family_of, tested_families
from nemo_rl_mg.models.layout import describe
from nemo_rl_mg.models.random_weights import write_random_model
from nemo_rl_mg.models.resolve import resolve
from nemo_rl_mg.planning.plan import make_plan
from nemo_rl_mg.rehearsal import oracle
from nemo_rl_mg.rehearsal.shrinking import small_config, small_recipe
from nemo_rl_mg.rewards.calling import Case
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.trainer.directory import read_metrics
from nemo_rl_mg.trainer.inputs import read_inputs

TOLERANCE = 1e-3
BEYOND_A_CPU = "the real weights, learning, speed, bfloat16, GPU kernels, NCCL, several nodes, and memory in practice"


class Rehearsal:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._folder = recipe, Path(tempfile.mkdtemp(prefix="rehearsal-"))
        self._run, self._rows, self._notes = self._folder / "run", dict[str, str](), list[str]()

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
        self._rows, failure = {name: f"-     {name}" for name in checks}, None
        try:
            for name, check in checks.items():
                try:
                    self._rows[name] = f"pass  {name:21}{check()}"
                except (InputError, RunError) as error:
                    self._rows[name], failure = f"FAIL  {name:21}{str(error).splitlines()[0]}", error
                    break
        finally:
            if not (failure and (self._run / "logs").exists()):
                shutil.rmtree(self._folder)
        return failure

    def __str__(self) -> str:
        return "\n".join(["", *self._rows.values(), "", *self._notes, f"A CPU can't check {BEYOND_A_CPU}."])

    def _layout(self) -> str:
        self._resolved = resolve(self._recipe, here=False)
        return describe(self._recipe)

    def _memory(self) -> str:
        if not (plan := make_plan(self._resolved)).fits:
            raise InputError(f"{plan.verdict()} `plan` says what would.")
        return plan.verdict()

    def _data(self) -> str:
        for seed, role in enumerate(self._recipe.roles):
            name = recipe_of(role, self._recipe).model.name
            if not family_of(config := hub.read_config(name)).is_tested:
                raise InputError(f"{name} can't be rehearsed. A CPU runs only {', '.join(tested_families())}.")
            write_random_model(self._folder / role, small_config(config), hub.side_files(name), seed)
        self._small, unchecked = small_recipe(self._recipe, self._folder)
        inputs = read_inputs(resolve(self._small))
        self._prompt = prompt = inputs.train.draw(0)
        text = inputs.chat.tokenizer.decode(prompt.ids.tolist())
        shown = map(printable, text.split("\n"))
        self._notes = [f"The first prompt, of {len(prompt.ids)} tokens:", *(f"  | {line}" for line in shown), ""]
        self._notes += [f"Not checked: {what}." for what in unchecked]
        answer = inputs.chat.decode(prompt.turns[0]) if prompt.turns else prompt.example.answer
        return f"{len(inputs.train.dataset):,} rows. The first answer is {answer!r:.40}."

    def _reward(self) -> str:
        """On the row's own answer, which a random model would never give."""
        if not self._recipe.rewards:
            return "The environment gives it." if self._recipe.has_rewards else "There is none."
        example, text = self._prompt.example, f"\\boxed{{{self._prompt.example.answer}}}"
        reply = text if isinstance(example.prompt, str) else [{"role": "assistant", "content": text}]
        case = Case(example.row, example.prompt, example.answer, example.source, text, reply, self._prompt.ids[:1])
        with RewardPool(self._small, self._folder / "rewards.log") as pool:
            (outcome,) = asyncio.run(pool.score([case]))
        if outcome.failure:
            lines = outcome.failure.strip().splitlines()
            raise InputError(f"{lines[0].partition('Traceback')[0].strip()} {lines[-1] * (len(lines) > 1)}")
        return f"{text:.50} gets {outcome.score}."

    def _first_step(self) -> str:
        trainer.train(self._small, ["train.steps=1"])
        shutil.copytree(self._run / "hf", self._folder / "first")
        return describe(self._small) + f", with {resolve(self._small).generation.backend}" * self._recipe.generates

    def _second_step(self) -> str:
        trainer.train(self._small, ["train.steps=2"])
        if not self._recipe.generates:
            return "There is no generator."
        error = max(row.get("train/token_mult_prob_error", 1) for row in read_metrics(self._run))
        if not error < 1 + TOLERANCE:
            raise RunError(f"The trainer and the generator disagree: token_mult_prob_error is {error:.4f}.")
        return f"token_mult_prob_error is {error:.6f}."

    def _logprobs(self) -> str:
        """The second step's samples must come from the first step's export, and not from the initial weights."""
        initial = self._folder / "policy"
        gap, stale = (oracle.gap(self._small, 2, [initial, model]) for model in (self._folder / "first", initial))
        if not gap < TOLERANCE:
            raise RunError(f"They are {gap:.1e} from those that transformers gets from the export.")
        if not stale > TOLERANCE:
            raise RunError("The first step did not change them.")
        return f"Within {gap:.6f} of transformers' on the export. The first step moved them by {stale:.2f}."
