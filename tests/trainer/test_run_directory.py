import itertools
import os
import resource
import shutil
import signal
import sys
import time

import pytest

from nemo_rl_mg import Policy, files
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError, RunError, StoppedEarly
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.trainer.checkpoints import FORMAT, Checkpoints
from nemo_rl_mg.trainer.directory import RunDirectory, read_metrics
from nemo_rl_mg.trainer.inputs import read_inputs
from nemo_rl_mg.trainer.models import Models
from nemo_rl_mg.trainer.saving import Saver
from nemo_rl_mg.trainer.stopping import Stopping
from tests.support import runs


def recipe_in(folder, *overrides):
    return load_recipe({"model": {"name": "a/b"}, "output": {"dir": str(folder)}}, overrides)


def save(folder, step, *overrides, reward=None, identity=None):
    recipe, checkpoints = recipe_in(folder, *overrides), Checkpoints(folder)
    with files.new_folder(checkpoints.folder(step)) as draft:
        state = {"step": step, "validation": {"validation/reward": reward}, "identity": identity}
        files.write_record(draft / "state.json", FORMAT, state)
        (draft / "weights").write_text("whole")
    checkpoints.prune(recipe.output)


def steps_in(folder):
    return [checkpoint.step for checkpoint in Checkpoints(folder).newest_first()]


def test_the_last_and_the_best_stay(tmp_path):
    for step, reward in enumerate([0.1, 0.9, None, 0.5, 0.2, None], 1):
        save(tmp_path, step, reward=reward)
    assert steps_in(tmp_path) == [6, 5, 2]


def exit_at_file_operation(number):
    operations = itertools.count(1)

    def hook(event, arguments):
        if event.startswith(("open", "os.")) and next(operations) == number:
            os._exit(9)

    sys.addaudithook(hook)


def test_a_writer_that_is_killed_at_any_stage_leaves_a_whole_checkpoint(tmp_path):
    for stage in range(1, 100):
        folder = tmp_path / str(stage)
        save(folder, 1)
        child = os.fork()
        if child == 0:
            exit_at_file_operation(stage)
            save(folder, 2, "output.keep_last=1")
            os._exit(0)
        is_done = os.waitpid(child, 0)[1] == 0
        assert steps_in(folder)
        assert all((one / "weights").read_text() == "whole" for one in folder.glob("checkpoints/step_*"))
        if is_done:
            break
    assert steps_in(folder) == [2] and stage > 10


def test_neither_a_draft_nor_a_damaged_checkpoint_displaces_the_last_good_one(tmp_path):
    output = recipe_in(tmp_path, "output.keep_last=1").output
    checkpoints = Checkpoints(tmp_path)
    save(tmp_path, 1)
    with files.new_folder(checkpoints.folder(2)) as draft:
        files.write_record(draft / "state.json", FORMAT, {"step": 2, "validation": {}})
        checkpoints.prune(output)
        assert steps_in(tmp_path) == [1]
    (checkpoints.folder(2) / "state.json").write_text("")
    checkpoints.prune(output)
    assert steps_in(tmp_path) == [1]


def test_a_save_that_fills_the_disk_leaves_the_last_checkpoint_and_nothing_else(small_model, tmp_path):
    settings = f"model.name={small_model('llama')}", "cluster.device=cpu", "output.save_every=1", "output.keep_last=1"
    with Policy(recipe_in(tmp_path, *settings)) as policy:
        recipe = policy.recipe
        with Saver(recipe, RunDirectory(recipe), Models(policy), {}, Stopping(recipe, None)) as saver:
            saver.save_if_due(1, position=0, validation={})
            runs.wait_until(lambda: steps_in(tmp_path) == [1])
            policy.workers.call(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
            with pytest.raises(RunError, match="GiB free on its disk"):
                saver.save_if_due(2, position=0, validation={})
                saver.save_if_due(3, position=0, validation={})  # which first waits for the one before
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step_000001"]


def test_only_a_change_that_cannot_be_resumed_is_refused_and_by_key(small_model, tmp_path):
    def identity_with(*overrides):
        return read_inputs(resolve(load_recipe(recipe, overrides))).identity

    recipe, directory = runs.write_recipe(tmp_path, small_model("llama")), RunDirectory(recipe_in(tmp_path / "run"))
    save(tmp_path / "run", 3, identity=identity_with())
    moved = shutil.copytree(small_model("llama"), tmp_path / "moved")
    assert not directory.is_finished(identity_with("optimizer.lr=0.1", f"model.name={moved}"))
    files_ = f"model.name={small_model('llama', seed=1)}", f"data.train={tmp_path}/validation.jsonl"
    for change in (*files_, "algorithm.name=dapo", "train.seed=1"):
        with pytest.raises(InputError, match=change.partition("=")[0]):
            directory.is_finished(identity_with(change))


def test_a_run_never_starts_over_on_top_of_damaged_checkpoints_or_of_someone_elses_files(tmp_path):
    save(tmp_path, 3)
    (tmp_path / "checkpoints/step_000003/state.json").write_text("")
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.tidy(next(checkpoints.newest_first(), None))
    with pytest.raises(InputError, match="is not a run's"), RunDirectory(recipe_in(tmp_path)):
        pass


def test_metrics_after_the_checkpoint_are_set_aside_with_a_torn_line(tmp_path):
    with RunDirectory(recipe_in(tmp_path)) as directory:
        for step in range(4):
            directory.add_metrics(step, {"value": float("nan")})
        files.append_text(tmp_path / "metrics.jsonl", '{"ste')
        directory.begin_at(2)
    assert read_metrics(tmp_path) == [{"step": step, "value": None} for step in range(3)]
    assert '"step": 3' in (tmp_path / "logs/repeated-metrics.jsonl").read_text()


def test_the_deadline_counts_from_before_set_up_and_leaves_time_for_a_step_and_a_save(tmp_path, monkeypatch):
    recipe = recipe_in(tmp_path, "train.time_limit_minutes=60")
    own = Stopping(recipe, started=time.time() - 3000)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time() + 600)))
    for stopping in (own, Stopping(recipe, None)):
        stopping.note("step", 300)
        stopping.check("step")
        stopping.note("save", 150)
        with pytest.raises(StoppedEarly, match="time limit"):
            stopping.check("step")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_asks_for_a_stop_and_the_old_handler_comes_back(tmp_path, number):
    before = signal.getsignal(number)
    with Stopping(recipe_in(tmp_path), None) as stopping:
        signal.raise_signal(number)
        with pytest.raises(StoppedEarly, match=number.name):
            stopping.check()
    assert signal.getsignal(number) == before
