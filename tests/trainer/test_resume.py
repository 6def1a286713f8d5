"""However a run is interrupted, it ends as one that was left alone."""

import os
import random
import re
import shutil
import signal
import time

import psutil
import pytest
import torch

from nemo_rl_mg.policy import manifest
from nemo_rl_mg.trainer.checkpoints import Checkpoint
from tests.support import oracle, runs

SECTIONS = {
    "algorithm": {"kl_coef": 0.05},
    "optimizer": {"lr": 1e-3, "warmup_steps": 2, "schedule": "cosine"},
    "train": {"steps": 6, "updates_per_step": 2},  # three epochs
    "validation": {"every": 2},
    "output": {"save_every": 1, "keep_last": None},
    "cluster": {"heartbeat_seconds": 15},
}
# Holds a step up for as long as a file of its number is there.
GATE = """
import os, time
def gated(batch):
    hold = f"{os.path.dirname(__file__)}/hold-{int(batch.groups[0]) // 4 + 1}"
    while os.path.exists(hold):
        print("Held", flush=True)
        time.sleep(0.2)
    return batch["rewards"] - batch["rewards"].mean()
"""


def write_recipe(folder, model, **sections):
    folder.mkdir(exist_ok=True)
    (folder / "gate.py").write_text(GATE)
    gated = {"algorithm": SECTIONS["algorithm"] | {"advantage": "gate.py:gated"}}
    return runs.write_recipe(folder, model, rows=8, **SECTIONS | gated | sections)


def lasting(run):
    return [
        {k: v for k, v in row.items() if not k.startswith("timing") and "restarts" not in k}
        for row in runs.read_metrics(run)
    ]


def assert_same_run(run, wanted):
    # Equal runs prove something only if the reference and the schedule have both had an effect.
    steps = runs.steps_of(run)
    assert steps[-1]["train/kl_penalty"] > 1e-3 and len({row["train/lr"] for row in steps}) > 3
    assert lasting(run) == lasting(wanted)
    torch.testing.assert_close(oracle.read_weights(run / "hf"), oracle.read_weights(wanted / "hf"), rtol=0, atol=0)


def resumed_steps(run):
    """A run that ignored its checkpoints and began again would end the same too."""
    return [int(step) for step in re.findall(r"Going on from \S+step_(\d+)", (run / "logs/driver.log").read_text())]


def wait_for_checkpoint(running, step):
    runs.wait_until(lambda: (running.run / f"checkpoints/step_{step:06}").exists() or running.driver.poll() is not None)
    assert running.driver.poll() is None, running.output


@pytest.fixture(scope="module")
def alone(small_model, tmp_path_factory):
    recipe = write_recipe(tmp_path_factory.mktemp("alone"), small_model("qwen3_moe"))
    runs.train(recipe)
    return recipe.parent / "run"


def test_a_run_that_is_killed_damaged_and_stopped_ends_bit_for_bit_the_same(small_model, tmp_path, alone):
    recipe = write_recipe(tmp_path, small_model("qwen3_moe"))
    (tmp_path / "hold-4").touch()
    with runs.Running(recipe) as running:
        wait_for_checkpoint(running, 3)
        running.driver.kill()
        running.finish(-signal.SIGKILL)
    with (running.run / "checkpoints/step_000003/policy/__0_0.distcp").open("r+b") as file:
        file.write(b"rot")

    with runs.Running(recipe, ("output.save_every=100",)) as running:  # from step 2, the end of an epoch
        runs.wait_until(lambda: "Held" in running.output)
        os.killpg(running.driver.pid, signal.SIGINT)  # as Ctrl-C does
        (tmp_path / "hold-4").unlink()
        running.finish(75)
    assert "step_000003 is damaged" in running.output
    stopped_after = len(runs.steps_of(running.run))
    assert stopped_after == 4  # the step under way, and no more

    (tmp_path / "hold-5").touch()
    with runs.Running(recipe) as running:
        runs.wait_until(lambda: "Held" in running.output)
        running.worker("generator-0").kill()
        (tmp_path / "hold-5").unlink()
        running.finish()
    assert "generator-0 died" in running.output
    assert runs.steps_of(running.run)[-1]["train/generator_restarts"] == 1
    assert resumed_steps(running.run) == [2, stopped_after]
    assert_same_run(running.run, alone)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_saves_the_step_under_way(small_model, tmp_path, alone, number):
    recipe = write_recipe(tmp_path, small_model("qwen3_moe"))
    (tmp_path / "hold-4").touch()
    with runs.Running(recipe, ("output.save_every=100",)) as running:
        runs.wait_until(lambda: "Held" in running.output)
        for process in running.processes():
            process.send_signal(number)
        time.sleep(3)  # for any that would die of it
        (tmp_path / "hold-4").unlink()
        running.finish(75)
    runs.train(recipe)
    assert resumed_steps(running.run) == [4]
    assert_same_run(running.run, alone)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_thirty_steps_of_smollm2_on_two_threads_repeat_bit_for_bit(tmp_path):
    settings = ["quickstart", "data.validation=null", "output.keep_last=1", "train.prompts_per_step=2"]
    (tmp_path / "varied.py").write_text(
        "def score(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]"
    )
    # No step may be idle. At the recipe's own rate, the model learns to give every sample the top score.
    settings += [f"reward={tmp_path}/varied.py:score", "generation.max_new_tokens=4", "optimizer.lr=1e-6"]
    for name, stops in (("alone", [30]), ("resumed", [15, 30])):
        for steps in stops:
            runs.command("train", *settings, f"output.dir={tmp_path / name}", f"train.steps={steps}")
    assert len(os.sched_getaffinity(0)) > 1 and resumed_steps(tmp_path / "resumed") == [15]
    norms = [[row["train/grad_norm"] for row in runs.steps_of(tmp_path / name)] for name in ("resumed", "alone")]
    assert norms[0] == norms[1] and min(norms[0]) > 0
    ours, wanted = (oracle.read_weights(tmp_path / name / "hf") for name in ("resumed", "alone"))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)


@pytest.mark.slow
def test_saved_rollouts_make_the_same_updates_with_no_generator(small_model, tmp_path, alone):
    recipe = write_recipe(tmp_path, small_model("qwen3_moe"))
    again = runs.train(recipe, f"train.from_rollouts={alone}")
    assert not (tmp_path / "run/logs/generator-0.log").exists()
    for ours, theirs in zip(again, runs.steps_of(alone), strict=True):
        for name in ("train/loss", "train/grad_norm", "train/reward", "train/token_mult_prob_error"):
            assert ours[name] == theirs[name]
    torch.testing.assert_close(oracle.read_weights(tmp_path / "run/hf"), oracle.read_weights(alone / "hf"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), ("cluster.devices_per_node=2", "parallel.fully_sharded=true")])
def test_a_run_from_a_checkpoint_is_one_from_its_export(small_model, tmp_path, alone, layout):
    """So its optimizer and schedule are new, and its reference is those weights, after a resume too."""
    other = ("train.seed=5", "train.steps=3", "train.updates_per_step=1", "optimizer.schedule=constant", *layout)
    exported = write_recipe(tmp_path / "exported", alone / "hf")
    runs.train(exported, *other)
    recipe = write_recipe(tmp_path / "started", small_model("qwen3_moe"))
    start = f"train.start_from={alone}/checkpoints/step_000006"
    runs.train(recipe, *other, start, "train.steps=2")
    runs.train(recipe, *other, start)
    assert resumed_steps(recipe.parent / "run") == [2]
    assert lasting(recipe.parent / "run") == lasting(exported.parent / "run")

    for change, message in (
        ("train.start_from=null", "train.start_from is not what"),
        (f"train.start_from={alone}", "newest is"),
        (f"model.name={small_model('llama')}", "the checkpoint's is"),
    ):
        assert message in runs.command("train", recipe, *other, start, change, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("step", range(1, 7))
def test_a_run_goes_on_from_every_step(alone, tmp_path, step):
    run = shutil.copytree(
        alone,
        tmp_path / "run",
        ignore=shutil.ignore_patterns("hf", *(f"step_{later:06}" for later in range(step + 1, 7))),
    )
    runs.command("train", run / "recipe.yaml", f"output.dir={run}")
    assert resumed_steps(run) == [step]
    assert_same_run(run, alone)


@pytest.mark.slow
def test_a_dead_rank_restarts_the_run_and_a_frozen_one_ends_it_at_the_limit(small_model, tmp_path):
    recipe = write_recipe(tmp_path, small_model("llama"), parallel={"tensor": 2})
    for step in (3, 5):
        (tmp_path / f"hold-{step}").touch()
    with runs.Running(recipe, ("cluster.devices_per_node=2", "cluster.max_restarts=1")) as running:
        for step, harm in ((3, psutil.Process.kill), (5, psutil.Process.suspend)):
            wait_for_checkpoint(running, step - 1)
            harm(running.worker("trainer-1"))
            (tmp_path / f"hold-{step}").unlink()
        running.finish(1)
    assert "trainer-1 died: its process ended. Starting again" in running.output
    assert "Error: trainer-1 froze" in running.output
    assert "Traceback" not in running.output
    assert resumed_steps(running.run) == [2]
    assert [row["step"] for row in runs.steps_of(running.run)] == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_requests_of_a_generator_that_dies_are_sent_again(small_model, tmp_path):
    recipe = write_recipe(
        tmp_path, small_model("llama", eos_token_id=None), generation={"max_new_tokens": 1500, "dedicated_devices": 2}
    )
    with runs.Running(recipe, ("cluster.devices_per_node=3", "train.steps=2", "data.validation=null")) as running:
        runs.wait_until(lambda: (running.run / "metrics.jsonl").exists())
        victim = running.worker("generator-1")
        idle_seconds = victim.cpu_times().user
        runs.wait_until(lambda: victim.cpu_times().user > idle_seconds + 1)  # which only decoding takes
        victim.kill()
        running.finish()
    first = runs.steps_of(running.run)[0]
    assert (first["train/generator_restarts"], first["train/samples"]) == (1, 32)


@pytest.mark.slow
def test_on_vllm_a_resumed_run_has_the_same_samples(small_model, tmp_path):
    recipes = [write_recipe(tmp_path / name, small_model("qwen3_moe"), generation={"backend": "vllm"}) for name in "ab"]
    wanted = runs.train(recipes[0])
    (tmp_path / "b/hold-4").touch()
    with runs.Running(recipes[1]) as running:
        wait_for_checkpoint(running, 3)
        running.driver.kill()
    (tmp_path / "b/hold-4").unlink()
    assert len(runs.train(recipes[1])) == len(wanted)
    assert resumed_steps(running.run) == [3]
    for ours, theirs in zip(lasting(running.run), lasting(tmp_path / "a/run"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    for step in range(1, 7):
        assert (
            len({str([row["response_ids"] for row in runs.rollouts(tmp_path / name / "run", step)]) for name in "ab"})
            == 1
        )


@pytest.mark.slow
def test_two_runs_start_at_once_on_one_machine(small_model, tmp_path):
    recipes = [write_recipe(tmp_path / name, small_model("llama")) for name in "ab"]
    with runs.Running(recipes[0]) as one, runs.Running(recipes[1], ("train.seed=1",)) as other:
        one.finish()
        other.finish()
    assert runs.rollouts(one.run, 1) != runs.rollouts(other.run, 1)


# A loss that, once a trainer rank has imported it, holds that rank at a random place of a sync or a save, on request.
TRAPS = """
import random, sys, time
from pathlib import Path

def trapped(function, name, chance):
    trap = Path(__file__).with_name(f"trap-{name}")
    def call(*arguments):
        if trap.exists() and random.random() < chance:
            trap.with_name("caught").touch()
            while trap.exists():
                time.sleep(0.05)
        return function(*arguments)
    return call

if "nemo_rl_mg.policy.worker" in sys.modules:
    from nemo_rl_mg.models.held_weights import HeldWeights
    from nemo_rl_mg.policy import chunk_writer, manifest
    HeldWeights.read = trapped(HeldWeights.read, "sync", 0.05)
    chunk_writer.write_chunks = trapped(chunk_writer.write_chunks, "save", 0.2)
    manifest.checksum = trapped(manifest.checksum, "save", 0.2)

def loss(scores, batch):
    return -batch["advantages"] * scores.logprobs
"""


def kill_one(running, moment, chance):
    """A worker in a sync or a save, and at other moments any process. Returns whether there was one to kill."""
    folder = running.recipe.parent
    done = len(runs.steps_of(running.run))
    if moment != "starting":
        runs.wait_until(lambda: len(runs.steps_of(running.run)) > done + 1 or running.driver.poll() is not None)
    try:
        if moment in ("sync", "save"):
            (folder / f"trap-{moment}").touch()
            runs.wait_until(lambda: (folder / "caught").exists() or running.driver.poll() is not None)
            victims = [running.worker(name) for name in ("trainer-0", "trainer-1", "generator-0")]
        else:
            time.sleep(chance.random() * (20 if moment == "starting" else 1))
            victims = sorted(running.processes(), key=lambda process: process.pid)
        victims[int(chance.random() * len(victims))].kill()
    except (psutil.NoSuchProcess, IndexError, StopIteration, FileNotFoundError):  # the last kill has ended the run
        return False
    finally:
        for name in (f"trap-{moment}", "caught"):
            (folder / name).unlink(missing_ok=True)
    return True


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_thirty_random_kills_some_in_a_sync_or_a_save_lose_nothing(small_model, tmp_path):
    def recipe_in(folder):
        folder.mkdir()
        (folder / "traps.py").write_text(TRAPS)
        return runs.write_recipe(folder, small_model("llama"), algorithm={"loss": "traps.py:loss"})

    recipe, chance = recipe_in(tmp_path / "killed"), random.Random(0)
    moments = ["sync"] * 10 + ["save"] * 8 + ["any"] * 9 + ["starting"] * 3
    chance.shuffle(moments)
    settings = ["cluster.devices_per_node=3", "generation.dedicated_devices=1", "generation.bucket_mib=0.05"]
    settings += ["data.validation=null", "optimizer.lr=1e-4", "output.save_every=1", "output.keep_last=1"]
    endless = (*settings, "train.steps=100000", "cluster.max_restarts=30", "cluster.heartbeat_seconds=15")
    while moments:
        with runs.Running(recipe, endless) as running:
            while moments and running.driver.poll() is None:
                if kill_one(running, moments[-1], chance):
                    moments.pop()
            done = len(runs.steps_of(running.run))
            runs.wait_until(lambda: len(runs.steps_of(running.run)) > done + 2 or running.driver.poll() is not None)
            running.driver.terminate()
            running.finish(running.driver.wait(200))
        for folder in running.run.glob("checkpoints/step_*"):
            manifest.verify(Checkpoint.read(folder).folder / "policy")

    steps = len(runs.steps_of(running.run)) + 1
    alone = recipe_in(tmp_path / "alone")
    for each in (recipe, alone):
        runs.train(each, *settings, f"train.steps={steps}")
    assert steps > 30 and sum(row["train/grad_norm"] > 0 for row in runs.steps_of(running.run)) > steps / 2
    assert lasting(running.run) == lasting(alone.parent / "run")
    ours, wanted = (oracle.read_weights(each.parent / "run/hf") for each in (recipe, alone))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)
