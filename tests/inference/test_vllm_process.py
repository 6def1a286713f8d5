"""What an engine's process on a GPU has set before it imports vLLM. Each engine here is a forked process."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import socket
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.distributed.allocator import VARIABLES
from nemo_rl_mg.inference.vllm_process import COMPILER_CACHES, prepare_process

CACHES = ["VLLM_CACHE_ROOT", *COMPILER_CACHES]


class Engine:
    """A process that has prepared itself, and lives until it is killed."""

    def __init__(self, environment):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        self._process = context.Process(target=self._live, args=(environment, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.environment, self.allocator_settings = ours.recv()
        self.caches = {Path(self.environment[name]) for name in CACHES}

    def kill(self):
        self._process.kill()
        self._process.join()

    @staticmethod
    def _live(environment, pipe):
        os.environ.update(environment)
        for name in set(VARIABLES) & set(environment):
            torch._C._accelerator_setAllocatorSettings(environment[name])  # as importing torch would have
        recipe = load_recipe({"model": {"name": "unused"}, "cluster": {"device": "cuda"}})
        prepare_process(recipe)
        prepare_process(recipe)  # a worker calls it twice
        pipe.send((dict(os.environ), torch._C._accelerator_getAllocatorSettings()))
        pipe.recv()


@pytest.fixture
def start(monkeypatch, tmp_path):
    for name in [*CACHES, "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    engines = []

    def start(device=0, **environment):
        engines.append(Engine({"LOCAL_RANK": str(device), **environment}))
        return engines[-1]

    yield start
    for engine in engines:
        engine.kill()


def test_living_engines_share_no_cache_and_the_next_run_has_those_of_its_device(start, tmp_path):
    first, second, of_another_run = start(device=0), start(device=1), start(device=0)
    caches = first.caches | second.caches | of_another_run.caches
    assert len(caches) == 3 * len(CACHES)
    assert all(cache.is_relative_to(tmp_path / ".cache/vllm") for cache in caches)
    first.kill()
    second.kill()
    assert start(device=1).caches == second.caches
    assert start(device=0).caches == first.caches


def test_nodes_share_no_cache_even_if_they_cannot_see_each_others_locks(start, monkeypatch):
    here = start()
    here.kill()
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert not here.caches & start().caches


@pytest.mark.parametrize("variable", CACHES)
def test_a_users_own_cache_folder_is_the_parent(start, tmp_path, variable):
    chosen = tmp_path / "chosen"
    first, second = (Path(start(**{variable: str(chosen)}).environment[variable]) for _ in range(2))
    assert first != second
    assert chosen in first.parents
    assert chosen in second.parents


def test_a_file_system_without_locks_gives_each_engine_a_temporary_cache(start, monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert not start().caches & start().caches


def test_ninja_is_found_though_the_environment_is_not_activated(start, tmp_path):
    path = start(PATH=str(tmp_path)).environment["PATH"]
    assert shutil.which("ninja", path=path)
    assert str(tmp_path) in path.split(os.pathsep)


@pytest.mark.parametrize("variable", VARIABLES)
def test_an_engine_has_the_users_allocator_options_except_for_expandable_segments(start, variable):
    engine = start(**{variable: "max_split_size_mb:64,expandable_segments:True"})
    assert engine.allocator_settings == "max_split_size_mb:64,expandable_segments:False"
    assert engine.environment[variable] == engine.allocator_settings
