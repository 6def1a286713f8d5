"""Syncs between real Megatron and engine ranks, in Ray. The oracle is the engine's own load of an export."""

import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from nemo_rl_mg import Policy, load_recipe
from nemo_rl_mg.distributed import workers
from nemo_rl_mg.errors import RunError, WorkerDied
from nemo_rl_mg.weight_sync.manager import engines_beside
from tests.support import oracle

slow = pytest.mark.slow


@contextmanager
def trained(model, folder, settings):
    """A policy that has had an update, its export, and engines whose weights are all NaN."""
    base = {
        "model": {"name": str(model)},
        "cluster": {"device": "cpu"},
        "generation": {"backend": "vllm", "max_new_tokens": 8, "bucket_mib": 0.03, "verify_weight_sync": True},
        "data": {"max_prompt_tokens": 64},
        "optimizer": {"lr": 0.01},
        "output": {"dir": str(folder)},
    }
    with Policy(load_recipe(base, settings.split())) as policy, engines_beside(policy, stop_ids=set()) as sync:
        policy.update(oracle.random_batch(), oracle.plain_loss)
        sync.engines.workers.call(lambda worker: poison(worker.engine.model))
        yield policy, sync


def poison(model):
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)


def compare_with_export(worker, export):
    """The parameters that differ from what the engine's own library reads from the export, and their bytes."""
    model = worker.engine.model
    synced = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    padding = {}
    if hasattr(model, "load_weights"):
        from nemo_rl_mg.inference.vllm_weights import _padding

        poison(model)
        worker.engine.weights.begin()
        model.load_weights(oracle.read_weights(export).items())
        worker.engine.weights.finish()
        wanted, padding = dict(model.named_parameters()), _padding(model)
    else:
        wanted = dict(oracle.load(export).named_parameters())
    wrong = [name for name, values in synced.items() if not torch.equal(values, wanted[name])]
    return wrong, sum((values.numel() - padding.get(name, 0)) * values.itemsize for name, values in synced.items())


def assert_engines_equal_export(policy, sync, folder):
    """Returns the bytes that the engines hold."""
    sync.engines.pause()
    policy.export(export := folder / "export", replace=True)
    results = sync.engines.workers.call(lambda worker: compare_with_export(worker, export))
    assert [wrong for wrong, _ in results] == [[]] * len(results)
    return sum(size for _, size in results)


def devices(trainer, dedicated=0):
    return f"cluster.devices_per_node={trainer + dedicated} generation.dedicated_devices={dedicated}"


EXPERT_PARALLEL = "generation.expert_parallel=true"
PAIRS = [
    ("qwen3_moe", f"{devices(2)} parallel.pipeline=2 generation.tensor_parallel=2"),
    ("llama", f"{devices(2, 2)} parallel.pipeline=2 generation.tensor_parallel=2"),
    ("qwen2", f"{devices(2, 2)} parallel.tensor=2 model.lora.rank=4"),
    ("qwen3", f"{devices(4)} parallel.tensor=2 generation.tensor_parallel=4 model.dtype=bfloat16"),
    ("qwen3", f"{devices(2)} parallel.tensor=2 generation.pipeline_parallel=2"),
    ("qwen3_moe", f"{devices(2, 2)} parallel.expert=2 generation.data_parallel=2 {EXPERT_PARALLEL}"),
    (
        "qwen3_moe",
        f"{devices(4)} parallel.expert_tensor=2 parallel.pipeline=2 generation.tensor_parallel=2 {EXPERT_PARALLEL}",
    ),
    ("qwen3_moe", f"{devices(2, 1)} parallel.fully_sharded=true parallel.expert=2"),
    ("nemotron_h", f"{devices(2, 2)} parallel.pipeline=2 generation.tensor_parallel=2"),
    ("nemotron_h", f"{devices(2)} parallel.tensor=2"),
]


@pytest.mark.parametrize(("family", "settings"), [pytest.param(*pair, marks=slow) for pair in PAIRS])
def test_vllm_gets_an_export_bit_for_bit_and_the_wire_carries_little_more(small_model, tmp_path, family, settings):
    with trained(small_model(family), tmp_path, settings) as (policy, sync):
        sync.send_weights(1)
        held_bytes = assert_engines_equal_export(policy, sync, tmp_path)
        print(f"{family} {settings}: {sync.sent_bytes / held_bytes:.3f}")
        assert 0 < sync.sent_bytes <= 1.1 * held_bytes


TRANSFORMERS = "generation.backend=transformers"


def calls_of_a_sync(sync, version):
    with patch.object(workers, "Call", side_effect=workers.Call) as calls:
        sync.send_weights(version)
    return calls.call_count


@slow
def test_the_drivers_calls_do_not_depend_on_the_models_size(small_model, tmp_path):
    counts = []
    for sizes in ({"num_hidden_layers": 2}, {"num_hidden_layers": 8, "num_experts": 32}):
        settings = f"{TRANSFORMERS} {devices(2, 1)} parallel.pipeline=2"
        with trained(small_model("qwen3_moe", **sizes), tmp_path, settings) as (_, sync):
            counts.append([calls_of_a_sync(sync, version) for version in (1, 2)])  # the first also plans
    assert counts[0] == counts[1]
    assert counts[0][1] <= 6


def harm_in_the_next_sync(worker, number):
    """As it loads its third bucket."""
    load, buckets = worker.engine.weights.load, []

    def load_or_signal(weights):
        buckets.append(load(weights))
        if len(buckets) == 3:
            os.kill(os.getpid(), number)

    worker.engine.weights.load = load_or_signal


@pytest.mark.parametrize(
    ("settings", "victim", "number"),
    [
        (f"{TRANSFORMERS} {devices(1, 2)}", 0, signal.SIGKILL),
        pytest.param(f"{TRANSFORMERS} {devices(2)} parallel.pipeline=2", 1, signal.SIGKILL, marks=slow),
        pytest.param(f"{TRANSFORMERS} {devices(2, 2)} cluster.heartbeat_seconds=15", 1, signal.SIGSTOP, marks=slow),
        pytest.param(f"{devices(2)} parallel.tensor=2 generation.offload=true", 0, signal.SIGKILL, marks=slow),
        pytest.param(f"{devices(1, 2)} generation.tensor_parallel=2", 1, signal.SIGKILL, marks=slow),
    ],
)
def test_an_engine_that_dies_in_a_sync_rejoins_the_same_trainer(small_model, tmp_path, settings, victim, number):
    with trained(small_model("qwen3_moe"), tmp_path, f"{settings} cluster.max_restarts=1") as (policy, sync):
        trainers = policy.workers.call(lambda worker: os.getpid())
        sync.engines.workers.rank(victim).call(lambda worker: harm_in_the_next_sync(worker, number))
        sync.send_weights(1)
        assert sync.engines.restarts == 1
        assert policy.workers.call(lambda worker: os.getpid()) == trainers
        assert_engines_equal_export(policy, sync, tmp_path)

        sync.engines.workers.rank(victim).call(lambda worker: harm_in_the_next_sync(worker, signal.SIGKILL))
        with pytest.raises(WorkerDied, match=f"generator-{victim} died"):  # once too often
            sync.send_weights(2)


def test_colocated_engines_take_what_their_device_has_and_checksums_show_a_copy_that_has_drifted(small_model, tmp_path):
    def drift(worker):
        worker.model.chunks[0].decoder.final_layernorm.weight.data[5] += 1e-6

    with trained(small_model("qwen3_next"), tmp_path, f"{TRANSFORMERS} {devices(2)}") as (policy, sync):
        sync.send_weights(1)
        assert sync.sent_bytes == 0
        assert_engines_equal_export(policy, sync, tmp_path)

        policy.workers.rank(1).call(drift)
        with pytest.raises(RunError, match=r"generator-1 got other values of model\.norm\.weight"):
            sync.send_weights(2)
