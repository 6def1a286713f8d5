"""The sbatch script of a run."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from nemo_rl_mg import files
from nemo_rl_mg.commands.submit.options import (
    Options,
    check_gpus,
    directive,
    has_gpus_per_task,
    sbatch_options,
    warn_of_one_cpu,
)
from nemo_rl_mg.config import ResolvedRecipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.memory.plan import warn_unless_it_fits
from nemo_rl_mg.resolve.recipe import resolve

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


def write(source: str, overrides: list[str]) -> str:
    recipe = _load_for_slurm(source, overrides)
    return _script(recipe, [source, *overrides])


def submit(source: str, overrides: list[str]) -> str:
    """Reads the data and downloads the model first, so that a mistake does not wait in the queue."""
    recipe = _load_for_slurm(source, overrides)
    script = _script(recipe, [source, *overrides])
    if not shutil.which("sbatch"):
        raise InputError("There is no sbatch here. With --dry-run, the script is printed instead.")
    # These are slow to import, and a dry run needs neither.
    from nemo_rl_mg.trainer.directory import RunDirectory
    from nemo_rl_mg.trainer.inputs import read_inputs

    # The directory's lock is released before sbatch, since the job may start at once and needs it.
    with RunDirectory(recipe) as directory:
        inputs = read_inputs(recipe, here=False)
        if directory.is_finished(inputs.identity):
            return f"{directory.path} has finished.\n"
        script_file = directory.path / "job.sbatch"
        files.write_text(script_file, script)
    result = subprocess.run(["sbatch", script_file], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise InputError(f"Slurm refused the job. Change slurm.options.\n{result.stderr.strip()}")
    return f"{result.stdout}Its output goes to {directory.path / 'logs'}\n"


def _load_for_slurm(source: str, overrides: list[str]) -> ResolvedRecipe:
    recipe = load_recipe(source, overrides)
    if recipe.output.save_every is None:
        raise InputError("output.save_every is null, but a job that is requeued needs checkpoints.")
    resolved = resolve(recipe, here=False)
    warn_unless_it_fits(resolved)
    return resolved


def _script(recipe: ResolvedRecipe, arguments: list[str]) -> str:
    """`arguments` are the recipe and its overrides, as the user gave them. Each node loads them again."""
    options = sbatch_options(recipe)
    check_gpus(recipe, options)
    warn_of_one_cpu(options)
    directives = [directive(name, value) for name, value in options.items()]

    # A container has an installation of its own, where this Python's path means nothing.
    program = ["nemo-rl-mg"] if recipe.slurm.container_image else [sys.executable, "-m", "nemo_rl_mg"]
    run = Path(recipe.output.dir)
    return TEMPLATE.format(
        directives="\n".join(directives),
        folder=shlex.quote(str(Path.cwd())),
        checkpoints=shlex.quote(str(run / "checkpoints")),
        logs=shlex.quote(str(run / "logs")),
        launcher=shlex.join(_srun_command(recipe, options)),
        command=shlex.join([*program, "node", "--", *arguments]),
    )


def _srun_command(recipe: ResolvedRecipe, options: Options) -> list[str]:
    command = ["srun"]
    if recipe.slurm.container_image:
        mounts = [f"{path}:{path}" for path in (Path.cwd(), Path(recipe.output.dir))]
        mounts += recipe.slurm.container_mounts
        command += [
            f"--container-image={recipe.slurm.container_image}",
            f"--container-mounts={','.join(mounts)}",
            f"--container-workdir={Path.cwd()}",
        ]
    if recipe.cluster.device == "cuda" and has_gpus_per_task(options):
        # Or srun takes the job's count, which may be meant for several tasks on a node.
        command.append(f"--gpus-per-task={recipe.cluster.devices_per_node}")
    return command
