"""The command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import json
import os
import sys
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from nemo_rl_mg.cli.noise import silence_upstream, upstream_output_to
from nemo_rl_mg.errors import InputError, RunError, StoppedEarly, printable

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
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the metrics, as one object.")] = False,
) -> None:
    """Run the recipe's validation on its model, with no training."""
    from nemo_rl_mg.config import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from nemo_rl_mg.commands.evaluate import evaluate

    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        metrics = evaluate(loaded)
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        print(f"{printable(name):40} {value:.6g}")


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Every device and host, in bytes.")] = False,
) -> None:
    """Work out the memory in each phase, from the model's config.json, and say whether it fits."""
    from nemo_rl_mg.commands.plan import show
    from nemo_rl_mg.config import load_recipe

    print(show.answer(load_recipe(recipe, overrides or ()), as_json))


@app.command()
def rehearse(
    recipe: RecipeName,
    overrides: Overrides = None,
    device: Annotated[
        Literal["cpu", "simulated", "cuda"], typer.Option(help="`simulated` runs a GPU's code paths on the CPU.")
    ] = "cpu",
) -> None:
    """Run two steps with a small model of the same architecture, and check them."""
    from nemo_rl_mg.config import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from nemo_rl_mg.commands.rehearse.checks import Rehearsal

    rehearsal = Rehearsal(loaded, device)
    failure = rehearsal.perform()
    print(rehearsal)
    if failure:
        raise failure


@app.command()
def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="The most that are tried, of each split.")] = 1000,
    reply: Annotated[str | None, typer.Option(help="A right reply, such as 'Answer: {answer}'.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Every finding, as one object.")] = False,
) -> None:
    """Try the reward on right and wrong replies, and list the rows where it errs."""
    from nemo_rl_mg.config import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from nemo_rl_mg.commands.audit import audit, show

    result = audit(loaded, rows, reply)
    print(json.dumps(show.as_object(result), default=str) if as_json else show.as_text(result))
    if result.findings:
        raise typer.Exit(1)


@app.command()
def rescore(
    rollouts: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run directory, or one file of its samples.")],
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option(help="A new folder, for the samples with their new rewards.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Every change, as one object.")] = False,
) -> None:
    """Score a run's saved samples again, as with reward=new.py:score, and show what changed."""
    from nemo_rl_mg.commands.rescore import rescore, show

    result = rescore(rollouts, overrides or (), output)
    print(json.dumps(show.as_object(result)) if as_json else show.as_text(result))


@app.command()
def check_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a hub id. Only its config.json is read.")],
    overrides: Overrides = None,
) -> None:
    """Hold the trainer to transformers, on a small random model with this one's config."""
    with upstream_output_to(Path(os.devnull)):
        from nemo_rl_mg.commands.check_model.check import check_model

        verdict = check_model(model, overrides or ())
    print(verdict)
    if verdict.kind != "agrees":
        raise typer.Exit(2 if verdict.kind == "refused" else 1)


@app.command()
def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and submit nothing.")] = False,
) -> None:
    """Train on Slurm, in as many jobs as it takes."""
    from nemo_rl_mg.commands.submit import script

    print(script.write(recipe, overrides or []) if dry_run else script.submit(recipe, overrides or []), end="")


@app.command(hidden=True)
def node(recipe: RecipeName, overrides: Overrides = None) -> None:
    """What each node of a Slurm job runs."""
    from nemo_rl_mg.commands.submit.node import serve

    serve(recipe, overrides or [])


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="A run directory, or one of its checkpoints.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    model: Annotated[str | None, typer.Option(help="The run's initial model, if it has moved.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Likewise, the run's model.tokenizer.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder. It needs no GPU."""
    from nemo_rl_mg.commands.export import export

    with upstream_output_to(Path(os.devnull)):
        checkpoint = export(run_dir, out_dir, model, tokenizer)
    print(f"Step {checkpoint.step} is in {out_dir}")


@app.command()
def convert(
    file: Annotated[Path, typer.Argument(help="A NeMo-RL recipe, a verl script, or a list of verl overrides.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARG]... [KEY=VALUE]...", help="A script's arguments, then the file's own keys."),
    ] = None,
) -> None:
    """Print the same recipe in our keys. A script is read, never run."""
    from nemo_rl_mg.commands.convert import convert

    sys.stdout.buffer.write(convert(file, overrides or ()).encode())  # a recipe is UTF-8 in any locale


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="One run, or several to compare.")],
    output: Annotated[Path | None, typer.Option(help="By default, report.html in the first run's directory.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="CONDITION", help="Show the samples that meet it, such as 'reward<1'.")
    ] = None,
) -> None:
    """Write a run's curves and samples as one HTML page."""
    from nemo_rl_mg.commands.report.page import render
    from nemo_rl_mg.files import writing

    output = output or run_dirs[0] / "report.html"
    page = render(run_dirs, where or [])
    with writing(output):
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    print(output)


@app.command()
def setup(
    gpu: Annotated[bool, typer.Option("--gpu", help="Also build the gpu extra. It needs nvcc, but no GPU.")] = False,
) -> None:
    """Fetch and build now what first use would, and report what is installed."""
    from nemo_rl_mg.cli.setup import set_up

    set_up(gpu)


def main() -> None:
    silence_upstream()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except StoppedEarly as stop:
        print(stop, file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)  # 75
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
