"""Validation alone, of the weights that `model.name` holds."""

import json
import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.config import Recipe, ResolvedRecipe, dump_recipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.launch import build_kernels
from nemo_rl_mg.inference.pool import EnginePool, start_engines
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.resolve.recipe import longest_prompt, resolve, resolve_roles
from nemo_rl_mg.rewards.pool import RewardPool
from nemo_rl_mg.rollout.demonstrations import demonstration
from nemo_rl_mg.rollout.episodes import Episodes
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.tracking.terminal import Terminal, logging_to
from nemo_rl_mg.trainer.agents import start_agents
from nemo_rl_mg.trainer.checkpoints import FORMAT
from nemo_rl_mg.trainer.directory import json_lines
from nemo_rl_mg.trainer.inputs import prepare_models, validation_prompts
from nemo_rl_mg.trainer.models import start_models
from nemo_rl_mg.trainer.recording import rollout_rows
from nemo_rl_mg.trainer.summaries import Metrics
from nemo_rl_mg.trainer.validation import has_validation_loss, validation_metrics

log = logging.getLogger(__name__)


def evaluate(written: Recipe) -> Metrics:
    """The engines read the weights themselves. A trainer starts only for a loss, as of `sft` and `distill`."""
    if not written.data.files("validation"):
        raise InputError("data.validation is required.")
    if not has_validation_loss(written):
        written = written.replace(parallel=Parallel())  # the trainer's layout need not fit these devices
    terminal = Terminal()
    with logging_to(terminal), ExitStack() as exits:
        recipe = resolve(written)
        roles = resolve_roles(recipe) if has_validation_loss(recipe) else None
        with terminal.stage("Reading the model and the data"):
            rows = Dataset(recipe, "validation")
            chat = load_chat(recipe)
            prompts = validation_prompts(rows, chat, recipe)
            if roles:
                prepare_models(roles, chat)
        step = _step_of_export(recipe)

        # Workers log to output.dir, where a run may be at work.
        folder = _new_folder(Path(recipe.output.dir))
        recipe = recipe.replace(output=recipe.output.replace(dir=str(folder)))
        files.write_text(folder / "recipe.yaml", dump_recipe(recipe))
        rewards = exits.enter_context(RewardPool.of(recipe, folder / "logs/rewards.log"))
        with terminal.stage("Starting Ray"):
            cluster = exits.enter_context(Cluster(recipe))

        if recipe.generates:
            groups = _roll_out(cluster, prompts, step, chat, rewards, terminal)
        else:
            groups = [[demonstration(prompt)] for prompt in prompts]
        _write_samples(folder / "samples.jsonl", groups, chat)  # first, since they show why a reward failed

        models = exits.enter_context(start_models(cluster, roles, terminal)) if roles else None
        metrics = validation_metrics(groups, recipe, models, step)
        files.write_text(folder / "metrics.json", json.dumps(metrics) + "\n")
        log.info("The samples are in %s", folder / "samples.jsonl")
        return metrics


def _roll_out(
    cluster: Cluster, prompts: list[Prompt], step: int, chat: Chat, rewards: RewardPool, terminal: Terminal
) -> list[list[Sample]]:
    recipe = cluster.recipe
    build_kernels(recipe)
    with (
        start_agents(cluster, terminal) as agents,
        start_engines(cluster, chat.stop_ids, reads_weights=True) as engines,
    ):
        with terminal.stage(f"Starting the generator ({recipe.generation.backend} on {recipe.cluster.device})"):
            engines.wait_until_started()
        engines.resume()
        episodes = Episodes(recipe, chat, rewards, engines, longest_prompt(recipe), agents)
        with terminal.stage(f"Sampling for {len(prompts)} prompts"):
            return engines.run(episodes.roll_out_validation(prompts, step), recover=lambda: _restart_dead(engines))


def _restart_dead(engines: EnginePool) -> None:
    engines.pause()
    engines.restart(engines.find_dead())
    engines.resume()


def _step_of_export(recipe: ResolvedRecipe) -> int:
    """A validation's seeds depend on its step. A run's export has its step in a file beside it."""
    model = Path(recipe.model.name).resolve()
    record = model.parent / "hf.json"
    if model.name == "hf" and record.exists():
        return int(files.read_record(record, FORMAT)["step"])
    return 0


def _new_folder(output: Path) -> Path:
    """The next of evaluations/000001, 000002..., so that none is overwritten."""
    evaluations = output / "evaluations"
    number = 1
    try:
        evaluations.mkdir(parents=True, exist_ok=True)
        while True:
            folder = evaluations / f"{number:06}"
            with suppress(FileExistsError):
                folder.mkdir()  # which only one of two evaluations that start together can
                (folder / "logs").mkdir()
                return folder
            number += 1
    except OSError as error:
        raise InputError(f"output.dir: {output} can't be written: {error}") from error


def _write_samples(file: Path, groups: list[list[Sample]], chat: Chat) -> None:
    samples = [sample for group in groups for sample in group]
    files.write_text(file, json_lines(rollout_rows(samples, chat, advantages={})))
