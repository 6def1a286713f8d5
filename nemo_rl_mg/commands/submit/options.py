"""The options of sbatch: ours, merged with the recipe's `slurm.options`, checked, and written as directives."""

import logging
import re
from pathlib import Path

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError

log = logging.getLogger(__name__)

Options = dict[str, str | int | bool]  # True is a flag without a value, and False leaves the option out

# One of our options gives way to any of these, which sbatch refuses beside it or which ask for the same thing.
GIVES_WAY_TO = {
    "ntasks-per-node": ("ntasks", "ntasks-per-gpu"),
    "gpus-per-node": ("gpus", "gpus-per-task", "gpus-per-socket"),
    "exclusive": ("oversubscribe",),
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "requeue": ("no-requeue",),
}
ASKS_FOR_CPUS = ("cpus-per-task", "cpus-per-gpu", "mincpus", "tres-per-task")
# One entry of --gres or --tres-per-task, such as gpu, gpu:8, gpu:h100:8 or gres/gpu=8.
GPU_RESOURCE = re.compile(r"(?:gres[/:])?gpu(?:[:=].*)?")
OPTION_NAME = re.compile(r"[a-z][a-z-]*")
NEEDS_NO_QUOTES = re.compile(r"[\w%/.,:@=+-]+")


def sbatch_options(recipe: ResolvedRecipe) -> Options:
    """Ours, and then the user's."""
    options = _default_options(recipe)
    user_options = {name.replace("_", "-"): value for name, value in recipe.slurm.options.items()}
    given = _without_false(user_options)
    for name, conflicting in GIVES_WAY_TO.items():
        if any(other in given for other in conflicting):
            options[name] = False
    if _gpu_resources(given, "gres") or _gpu_resources(given, "tres-per-task"):
        options["gpus-per-node"] = False
    return _without_false(options | user_options)


def has_gpus_per_task(options: Options) -> bool:
    return "gpus-per-task" in options or bool(_gpu_resources(options, "tres-per-task"))


def check_gpus(recipe: ResolvedRecipe, options: Options) -> None:
    """Where the options say how many GPUs a node gets, too few need not wait in the queue."""
    if recipe.cluster.device != "cuda":
        return
    for name, count in _gpus_per_node(recipe, options).items():
        if count < recipe.cluster.devices_per_node:
            raise InputError(
                f"slurm.options: {name}={options[name]} gives each node {count} of the "
                f"{recipe.cluster.devices_per_node} GPUs in cluster.devices_per_node."
            )


def warn_of_one_cpu(options: Options) -> None:
    has_whole_nodes = options.get("exclusive") is True  # with "user" or "mcs", it has only what it asks for
    asks_for_cpus = any(name in options for name in ASKS_FOR_CPUS)
    if not has_whole_nodes and not asks_for_cpus:
        log.warning("slurm.options: on a node that it shares, the job may get only one CPU. Set cpus-per-task.")


def directive(name: str, value: str | int | bool) -> str:
    """sbatch has quoting of its own, in which nothing can hold a line break."""
    text = str(value)
    if not OPTION_NAME.fullmatch(name) or not text.isprintable():
        raise InputError(f"slurm.options: sbatch can't be given {name!r} as {text!r}.")
    if value is True:
        return f"#SBATCH --{name}"
    if NEEDS_NO_QUOTES.fullmatch(text):
        return f"#SBATCH --{name}={text}"
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'#SBATCH --{name}="{escaped}"'


def _default_options(recipe: ResolvedRecipe) -> Options:
    run = Path(recipe.output.dir)
    escaped_run = str(run).replace("%", "%%")  # in a file's name, sbatch replaces the likes of %j
    return {
        "job-name": run.name,
        "nodes": recipe.cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": recipe.cluster.devices_per_node if recipe.cluster.device == "cuda" else False,
        "exclusive": True,
        "mem": 0,  # all that a node has
        "time": recipe.slurm.minutes,
        "requeue": True,
        "open-mode": "append",  # a requeued job keeps its id, and so its log's name
        "output": f"{escaped_run}/logs/slurm-%j.log",
    }


def _without_false(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not False}  # 0 is a value


def _gpus_per_node(recipe: ResolvedRecipe, options: Options) -> dict[str, int]:
    """By each option that decides it."""
    counts = {}
    gres_gpus = _gpu_resources(options, "gres")
    if gres_gpus:
        counts["gres"] = _count_gpus(gres_gpus)
    if "gpus-per-node" in options:
        counts["gpus-per-node"] = _count_gpus(_entries(options, "gpus-per-node"))
    if "gpus" in options and "nodes" not in recipe.slurm.options:  # the user's own `nodes` may be a range
        job_gpus = _count_gpus(_entries(options, "gpus"))
        counts["gpus"] = job_gpus // recipe.cluster.nodes
    tasks_per_node = options.get("ntasks-per-node")
    if "gpus-per-task" in options and isinstance(tasks_per_node, int):
        task_gpus = _count_gpus(_entries(options, "gpus-per-task"))
        counts["gpus-per-task"] = tasks_per_node * task_gpus
    return counts


def _entries(options: Options, name: str) -> list[str]:
    return str(options.get(name, "")).split(",")


def _gpu_resources(options: Options, name: str) -> list[str]:
    return [entry for entry in _entries(options, name) if GPU_RESOURCE.fullmatch(entry)]


def _count_gpus(entries: list[str]) -> int:
    """An entry ends in its count, or asks for one: h100:8 is 8, and gpu:h100 is 1."""
    total = 0
    for entry in entries:
        ending = re.split("[:=]", entry)[-1]
        total += int(ending) if ending.isdecimal() else 1
    return total
