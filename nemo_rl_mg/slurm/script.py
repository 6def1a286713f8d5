"""The sbatch script of a run."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from nemo_rl_mg.config import Recipe, load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.resolve import resolve
from nemo_rl_mg.planning.plan import warn_unless_it_fits

TEMPLATE = """\
#!/bin/bash
{directives}

cd {folder} || exit
# Ray answers only those who have this job's token.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
# The run saves and stops in time for this.
export SLURM_JOB_END_TIME=$(date +%s -d "$(squeue --noheader --format=%e --job="$SLURM_JOB_ID")")

newest_checkpoint() {{ ls {checkpoints} 2>/dev/null | tail -n 1; }}
before=$(newest_checkpoint)

# Every node joins Ray, and the first one trains.
timeout $((SLURM_JOB_END_TIME - $(date +%s) - 5)) {launcher} \\
    {command}
status=$?

# 75: it stopped early. 124: it ran out of time in a step. A job that saved nothing would do no better again.
if [[ ($status == 75 || $status == 124) && $(newest_checkpoint) != "$before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def write(source: str, overrides: list[str]) -> str:
    return _script(_checked(source, overrides), [source, *overrides])


def _script(recipe: Recipe, arguments: list[str]) -> str:
    run, slurm = Path(recipe.output.dir), recipe.slurm
    options = {
        "job-name": run.name,
        "nodes": recipe.cluster.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": recipe.cluster.device == "cuda" and recipe.cluster.devices_per_node,
        "exclusive": True,
        "mem": 0,
        "time": slurm.minutes,
        "requeue": True,
        "open-mode": "append",
        "output": str(run).replace("%", "%%") + "/logs/slurm-%j.log",
    } | {name.replace("_", "-"): value for name, value in slurm.options.items()}
    launcher, program = ["srun"], [sys.executable, "-m", "nemo_rl_mg"]
    if slurm.container_image:
        mounts = ",".join([*(f"{path}:{path}" for path in (Path.cwd(), run)), *slurm.container_mounts])
        launcher += [
            f"--container-image={slurm.container_image}",
            f"--container-mounts={mounts}",
            f"--container-workdir={Path.cwd()}",
        ]
        program = ["nemo-rl-mg"]
    return TEMPLATE.format(
        directives="\n".join(_directive(name, value) for name, value in options.items() if value is not False),
        folder=shlex.quote(str(Path.cwd())),
        checkpoints=shlex.quote(str(run / "checkpoints")),
        launcher=shlex.join(launcher),
        command=shlex.join([*program, "node", "--", *arguments]),
    )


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


def _checked(source: str, overrides: list[str]) -> Recipe:
    recipe = load_recipe(source, overrides)
    if recipe.output.save_every is None:
        raise InputError("output.save_every is null, but a job that is requeued needs checkpoints.")
    warn_unless_it_fits(recipe := resolve(recipe, here=False))
    return recipe


def _directive(name: str, value: object) -> str:
    """sbatch has quoting of its own, in which nothing can hold a line break."""
    text = str(value)
    if not re.fullmatch(r"[a-z][a-z-]*", name) or not text.isprintable():
        raise InputError(f"slurm.options: sbatch can't be given {name!r} as {text!r}.")
    if not re.fullmatch(r"[\w%/.,:@=+-]+", text):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}" + ("" if value is True else f"={text}")
