"""The command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl_mg.cli.noise import silence_upstream, upstream_output_to
from nemo_rl_mg.errors import InputError, RunError, StoppedEarly

STARTED = time.time()

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, help="Megatron-native GRPO."
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train, or go on from the run's last checkpoint."""
    from nemo_rl_mg import trainer

    trainer.train(recipe, overrides or (), started=STARTED)


@app.command()
def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and submit nothing.")] = False,
) -> None:
    """Train on Slurm, in as many jobs as it takes."""
    from nemo_rl_mg.slurm import script

    print(script.write(recipe, overrides or []) if dry_run else script.submit(recipe, overrides or []), end="")


@app.command(hidden=True)
def node(recipe: RecipeName, overrides: Overrides = None) -> None:
    """What each node of a Slurm job runs."""
    from nemo_rl_mg.slurm.node import serve

    serve(recipe, overrides or [])


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="A run directory, or one of its checkpoints.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    model: Annotated[str | None, typer.Option(help="The run's initial model, if it has moved.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder. It needs no GPU."""
    from nemo_rl_mg.trainer.export import export

    with upstream_output_to(Path(os.devnull)):
        checkpoint = export(run_dir, out_dir, model)
    print(f"Step {checkpoint.step} is in {out_dir}")


@app.command()
def setup() -> None:
    """Fetch and build now what first use would, and report what is installed."""
    from nemo_rl_mg.cli.setup import set_up

    set_up()


def main() -> None:
    silence_upstream()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, RunError, StoppedEarly, OSError) as error:
        print(error if isinstance(error, StoppedEarly) else f"Error: {error}", file=sys.stderr)
        sys.exit(75 if isinstance(error, StoppedEarly) else 2 if isinstance(error, InputError) else 1)
