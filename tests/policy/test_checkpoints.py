"""A saved policy goes on in any layout, and nothing that is wrong with it passes in silence."""

import pickle
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from nemo_rl_mg.errors import DamagedCheckpoint, InputError, RunError
from nemo_rl_mg.policy import manifest
from tests.support import oracle
from tests.support.agreement import DELTA_NET
from tests.support.workers import on_ranks, recipe_for

OPTIMIZER = (
    "optimizer.lr=0.01",
    "optimizer.eps=1e-4",
    "optimizer.schedule=cosine",
    "optimizer.warmup_steps=1",
    "train.steps=4",
)


def save(rank, folder):
    rank.worker.start_save(folder)
    rank.worker.finish_save()


def next_update(rank):
    before, metrics = rank.weights(), rank.update(oracle.random_batch(seed=9))
    return metrics, {name: tensor - before[name] for name, tensor in rank.weights().items()}, rank.weights()


@pytest.mark.parametrize(
    ("family", "first", "others"),
    [
        ("qwen3_moe", "tensor=2 expert=2", ["pipeline=2", ""]),
        ("nemotron_h_moe", "pipeline=2", ["tensor=2 expert_tensor=2"]),
        ("llama", "data=2", ["pipeline=2 virtual_pipeline=2"]),
        pytest.param("llama", "pipeline=2", ["tensor=2"], marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "tensor=2", ["data=2 expert=2"], marks=pytest.mark.slow),
        pytest.param("qwen3_next", "tensor=2", ["context=2 expert=2"], marks=pytest.mark.slow),
        *(
            pytest.param(family, "tensor=2 expert=2", ["pipeline=2"], marks=pytest.mark.slow)
            for family in ("qwen3_5_moe", "nemotron_3", "glm4_moe", "gpt_oss", "minimax_m2", "glm_moe_dsa")
        ),
    ],
)
def test_the_next_update_is_the_same_in_another_layout(small_model, tmp_path, family, first, others):
    # With a delta net's usual settings, the weights' last bits move the gradient's norm by 1e-4 in `transformers` too.
    folder = small_model(family, **DELTA_NET if family in ("qwen3_next", "qwen3_5_moe") else {})

    def train_and_save(rank):
        for seed in range(2):
            rank.update(oracle.random_batch(seed=seed))
        rank.worker.start_save(tmp_path)
        result = next_update(rank)  # while it is being written
        rank.worker.finish_save()
        return result

    wanted_metrics, wanted_change, wanted = on_ranks(recipe_for(folder, first, *OPTIMIZER), train_and_save)
    for layout in others:
        metrics, change, weights = on_ranks(
            recipe_for(folder, layout, *OPTIMIZER),
            lambda rank: rank.worker.load(tmp_path) or next_update(rank),
        )
        assert (metrics["lr"], metrics["grad_norm"]) == pytest.approx(
            (wanted_metrics["lr"], wanted_metrics["grad_norm"]), rel=1e-5
        )
        oracle.assert_same_tensors(weights, wanted, 1e-5)
        oracle.assert_same_tensors(change, wanted_change, 1e-3)  # which a lost optimizer state could not hide in


@pytest.mark.parametrize("updates", [0, 2])
def test_bfloat16_goes_on_from_its_float32_master_weights(small_model, tmp_path, updates):
    def train_and_save(rank):
        for seed in range(updates):
            rank.update(oracle.random_batch(seed=seed))
        return save(rank, tmp_path) or (next_update(rank), next_update(rank))[1][2]

    recipe = recipe_for(small_model("nemotron_h"), "data=2", "model.dtype=bfloat16", *OPTIMIZER)
    wanted = on_ranks(recipe, train_and_save)
    resumed = on_ranks(recipe, lambda rank: rank.worker.load(tmp_path) or (next_update(rank), next_update(rank))[1][2])
    torch.testing.assert_close(resumed, wanted, rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(small_model, tmp_path_factory):
    recipe, folder = recipe_for(small_model("llama")), tmp_path_factory.mktemp("saved")
    on_ranks(recipe, lambda rank: save(rank, folder))
    return recipe, folder


def test_a_changed_bit_or_a_lost_file_is_named(saved, tmp_path):
    manifest.verify(saved[1])
    for file in saved[1].iterdir():
        for damage in (
            lambda path: path.unlink(),
            lambda path: path.write_bytes((old := path.read_bytes())[:-9] + bytes([old[-9] ^ 1]) + old[-8:]),
        ):
            shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
            damage(tmp_path / file.name)
            with pytest.raises(DamagedCheckpoint, match=file.name):
                manifest.verify(tmp_path)


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    (tmp_path / manifest.NAME).write_text('{"format": 2}')
    with pytest.raises(InputError, match="later release") as error:
        manifest.read(tmp_path)
    assert error.type is InputError


@pytest.mark.parametrize("name", [".metadata", "common.pt", "__0_0.distcp"])
def test_loading_runs_no_code_from_a_checkpoint(saved, tmp_path, name):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = shutil.copytree(saved[1], tmp_path / "checkpoint")
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(Touch()))
    else:
        torch.save(Touch(), folder / name)
        index = pickle.loads((folder / ".metadata").read_bytes())
        for place in (place for place in index.storage_data.values() if place.relative_path == name):
            place.offset, place.length = 0, (folder / name).stat().st_size
        (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(BaseException, match=r"plain data|[Ww]eights.only"):
        on_ranks(saved[0], lambda rank: rank.worker.load(folder))
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_is_an_error_that_leaves_no_manifest(small_model, tmp_path):
    def save_without_room(rank):
        if torch.distributed.get_rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        save(rank, tmp_path)

    with pytest.raises(RunError, match="GiB free on its disk"):
        on_ranks(recipe_for(small_model("llama"), "tensor=2"), save_without_room)
    assert not (tmp_path / manifest.NAME).exists()
