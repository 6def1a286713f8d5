import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

ROOT = Path(__file__).parents[1]

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", RAY_USAGE_STATS_ENABLED="0")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # for workers
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU, and no others")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if config.getoption("--gpu"):
        config.option.numprocesses = 0  # each of those tests needs the GPUs to itself


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("--gpu"):
            return item.get_closest_marker("gpu")
        return config.getoption("--all") or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.accelerator.device_count() < (needed := marker.args[0] if marker.args else 1):
            pytest.skip(f"it needs {needed} GPUs")


@pytest.fixture(scope="session", autouse=True)
def compile_caches(tmp_path_factory):
    """An engine on a GPU, a simulated one too, claims a folder there."""
    os.environ.setdefault("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Gives the folder of a family's small model, with any changes to its config."""
    from tests.support.models import save_model

    return functools.cache(lambda name, **changes: save_model(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("the public data in ../shared is not here")
    return folder
