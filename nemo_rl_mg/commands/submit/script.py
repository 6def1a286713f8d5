"""The sbatch script of a run."""

import logging
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from nemo_rl_mg.config import Recipe, ResolvedRecipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.memory.plan import warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve

log = logging.getLogger(__name__)

TEMPLATE = """\
#!/bin/bash
{directives}

cd {folder} || exit
# Ray answers only those who have this job's token.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
# The run saves and stops in time for this.
export SLURM_JOB_END_TIME=$(date +%s -d "$(squeue --noheader --format=%e --job="$SLURM_JOB_ID")")

# Without these, srun gives each node's one task all the CPUs and GPUs that the job has there.
unset SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_EXACT
unset SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND

newest_checkpoint() {{ ls {checkpoints} 2>/dev/null | tail -n 1; }}
before=$(newest_checkpoint)

# Every node joins Ray, and the first one trains.
timeout $((SLURM_JOB_END_TIME - $(date +%s) - 5)) {launcher} \\
    --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=1 \\
    {command}
status=$?

# A 75 makes srun end the other nodes too, and if it has to kill one, it reports that instead.
if [[ -e {logs}/job-$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}/stopped ]]; then
    status=75
fi

# 75: it stopped early. 124: it ran out of time in a step. A job that saved nothing would do no better again.
if [[ ($status == 75 || $status == 124) && $(newest_checkpoint) != "$before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


Options = dict[str, str | int | bool]

# One of our options gives way to any of these, which sbatch refuses beside it or which ask for the same thing.
GIVES_WAY_TO = {
    "ntasks-per-node": ("ntasks", "ntasks-per-gpu"),
    "gpus-per-node": ("gpus", "gpus-per-task", "gpus-per-socket"),
    "exclusive": ("oversubscribe",),
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "requeue": ("no-requeue",),
}
# One entry of --gres or --tres-per-task, such as gpu, gpu:8, gpu:h100:8 or gres/gpu=8.
GPU_RESOURCE = re.compile(r"(?:gres[/:])?gpu(?:[:=].*)?")


def write(source: str, overrides: list[str]) -> str:
    return _script(_checked(source, overrides), [source, *overrides])


def _script(recipe: Recipe, arguments: list[str]) -> str:
    run, slurm = Path(recipe.output.dir), recipe.slurm
    options = _options(recipe)
    _check_gpus(recipe, options)
    _warn_of_one_cpu(options)
    launcher, program = ["srun"], [sys.executable, "-m", "nemo_rl_mg"]
    if slurm.container_image:
        mounts = ",".join([*(f"{path}:{path}" for path in (Path.cwd(), run)), *slurm.container_mounts])
        launcher += [
            f"--container-image={slurm.container_image}",
            f"--container-mounts={mounts}",
            f"--container-workdir={Path.cwd()}",
        ]
        program = ["nemo-rl-mg"]
    has_gpus_per_task = "gpus-per-task" in options or _gpu_resources(options, "tres-per-task")
    if recipe.cluster.device == "cuda" and has_gpus_per_task:
        # Or srun takes the job's count, which may be meant for several tasks on a node.
        launcher.append(f"--gpus-per-task={recipe.cluster.devices_per_node}")
    return TEMPLATE.format(
        directives="\n".join(_directive(name, value) for name, value in options.items()),
        folder=shlex.quote(str(Path.cwd())),
        checkpoints=shlex.quote(str(run / "checkpoints")),
        logs=shlex.quote(str(run / "logs")),
        launcher=shlex.join(launcher),
        command=shlex.join([*program, "node", "--", *arguments]),
    )


def _options(recipe: Recipe) -> Options:
    """Those of sbatch: ours, and then the user's."""
    run = Path(recipe.output.dir)
    ours: Options = {
        "job-name": run.name,
        "nodes": recipe.cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": recipe.cluster.devices_per_node if recipe.cluster.device == "cuda" else False,
        "exclusive": True,
        "mem": 0,
        "time": recipe.slurm.minutes,
        "requeue": True,
        "open-mode": "append",
        "output": str(run).replace("%", "%%") + "/logs/slurm-%j.log",
    }
    theirs = {name.replace("_", "-"): value for name, value in recipe.slurm.options.items()}
    for name, rivals in GIVES_WAY_TO.items():
        if any(theirs.get(rival, False) is not False for rival in rivals):
            ours[name] = False
    if _gpu_resources(theirs, "gres") or _gpu_resources(theirs, "tres-per-task"):
        ours["gpus-per-node"] = False
    return {name: value for name, value in (ours | theirs).items() if value is not False}


def _gpu_resources(options: Options, name: str) -> list[str]:
    entries = str(options.get(name, "")).split(",")
    return [entry for entry in entries if GPU_RESOURCE.fullmatch(entry)]


def _count_gpus(entries: list[str]) -> int:
    """An entry ends in its count, or asks for one: h100:8 is 8, and gpu:h100 is 1."""
    endings = [re.split("[:=]", entry)[-1] for entry in entries]
    return sum(int(ending) if ending.isdecimal() else 1 for ending in endings)


def _check_gpus(recipe: Recipe, options: Options) -> None:
    """Where the options say how many GPUs a node gets, too few need not wait in the queue."""
    if recipe.cluster.device != "cuda":
        return
    per_node = {}
    if entries := _gpu_resources(options, "gres"):
        per_node["gres"] = _count_gpus(entries)
    if "gpus-per-node" in options:
        per_node["gpus-per-node"] = _count_gpus(str(options["gpus-per-node"]).split(","))
    if "gpus" in options and "nodes" not in recipe.slurm.options:
        per_node["gpus"] = _count_gpus(str(options["gpus"]).split(",")) // recipe.cluster.nodes
    if "gpus-per-task" in options and isinstance(tasks := options.get("ntasks-per-node"), int):
        per_node["gpus-per-task"] = tasks * _count_gpus(str(options["gpus-per-task"]).split(","))
    for name, count in per_node.items():
        if count < recipe.cluster.devices_per_node:
            raise InputError(
                f"slurm.options: {name}={options[name]} gives each node {count} of the "
                f"{recipe.cluster.devices_per_node} GPUs in cluster.devices_per_node."
            )


def _warn_of_one_cpu(options: Options) -> None:
    has_whole_nodes = options.get("exclusive") is True  # with "user" or "mcs", it has only what it asks for
    asks_for_cpus = any(name in options for name in ("cpus-per-task", "cpus-per-gpu", "mincpus", "tres-per-task"))
    if not has_whole_nodes and not asks_for_cpus:
        log.warning("slurm.options: on a node that it shares, the job may get only one CPU. Set cpus-per-task.")


def submit(source: str, overrides: list[str]) -> str:
    """Reads the data and downloads the model first, so that a mistake does not wait in the queue."""
    recipe = _checked(source, overrides)
    script = _script(recipe, [source, *overrides])
    if not shutil.which("sbatch"):
        raise InputError("There is no sbatch here. With --dry-run, the script is printed instead.")
    from nemo_rl_mg.trainer.directory import RunDirectory
    from nemo_rl_mg.trainer.inputs import read_inputs

    with RunDirectory(recipe) as directory:
        if directory.is_finished(read_inputs(recipe, here=False).identity):
            return f"{directory.path} has finished.\n"
        (directory.path / "job.sbatch").write_text(script)
    result = subprocess.run(["sbatch", directory.path / "job.sbatch"], capture_output=True, text=True, check=False)
    if result.returncode:
        raise InputError(f"Slurm refused the job. Change slurm.options.\n{result.stderr.strip()}")
    return f"{result.stdout}Its output goes to {directory.path / 'logs'}\n"


def _checked(source: str, overrides: list[str]) -> ResolvedRecipe:
    recipe = load_recipe(source, overrides)
    if recipe.output.save_every is None:
        raise InputError("output.save_every is null, but a job that is requeued needs checkpoints.")
    resolved = resolve(recipe, here=False)
    warn_unless_it_fits(resolved)
    return resolved


def _directive(name: str, value: object) -> str:
    """sbatch has quoting of its own, in which nothing can hold a line break."""
    text = str(value)
    if not re.fullmatch(r"[a-z][a-z-]*", name) or not text.isprintable():
        raise InputError(f"slurm.options: sbatch can't be given {name!r} as {text!r}.")
    if not re.fullmatch(r"[\w%/.,:@=+-]+", text):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}" + ("" if value is True else f"={text}")
