"""Routes, kept sets and a teacher's log-probs go from their makers to their users, and not by way of the driver."""

import copy
import dataclasses
import gc
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import ray
import torch
from ray._private import internal_api

from nemo_rl_mg.algorithms.advantages import with_advantages
from nemo_rl_mg.algorithms.updates import minibatches
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.distributed import object_store
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.policy.dispatch import Dispatcher
from nemo_rl_mg.rollout.sampler import Sampler
from nemo_rl_mg.rollout.samples import to_batch
from tests.support import offline, runs, stand_ins
from tests.support.workers import recipe_for

ROUTE_SHAPE, KEPT_WIDTH, PROMPT, STORE_BYTES = (128, 8), 256, 5, 80 * 2**20  # each is 1 KiB a token
BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's `struct tcp_info`


@pytest.fixture(scope="module")
def scene(small_model):
    """One engine, and two shards of two ranks."""
    recipe = recipe_for(small_model("qwen3_moe"), "data=2", "generation.backend=vllm")
    with ray_reaper.scratch_folder() as scratch:
        ray_loopback.start(scratch, num_cpus=0, num_gpus=0, object_store_memory=STORE_BYTES, logging_level="error")
        try:

            def start_replica(index):
                process = stand_ins.spawn("engine", scratch)
                return stand_ins.start_engine(process, "engine", route_shape=ROUTE_SHAPE, kept_width=KEPT_WIDTH)

            one_device = recipe.replace(cluster=recipe.cluster.replace(devices_per_node=1))
            with EnginePool(one_device, start_replica) as pool:
                ranks = stand_ins.start_ranks([stand_ins.spawn("ranks", scratch)], shards=2, ranks_per_shard=2)
                pool.wait_until_started()
                pool.resume()
                dispatcher = Dispatcher(ranks, recipe)
                yield SimpleNamespace(
                    recipe=recipe, pool=pool, sampler=Sampler(pool, 0), ranks=ranks, dispatcher=dispatcher, at=scratch
                )
        finally:
            ray.shutdown()


def generate(scene, turns, groups=2):
    def recover():
        scene.pool.restart(scene.pool.find_dead())
        scene.pool.resume()

    return scene.pool.run(stand_ins.roll_out(scene.sampler, groups, 3, PROMPT, turns), recover)


def wanted_fields(samples):
    """Each sample's routes and kept sets, worked out a token at a time."""
    fields, firsts = [], {}
    for sample in samples:
        first = firsts.setdefault(sample.prompt.position, sample)
        marks = [first.completions[0].ids[0]] * PROMPT
        for start, turn in zip(sample.branches[0].starts, sample.completions, strict=True):
            marks += [turn.ids[0]] * (start + len(turn.ids) - 1 - len(marks))  # up to the last that the turn computed
        by_mark = {mark: stand_ins.pattern(int(mark), len(marks), ROUTE_SHAPE, np.int16) for mark in set(marks)}
        routes = [by_mark[mark][token] for token, mark in enumerate(marks)]
        kept = [stand_ins.pattern(int(t.ids[0]), len(t.ids), (KEPT_WIDTH,), np.int32) for t in sample.completions]
        fields.append((np.stack([*routes, routes[-1]]), np.concatenate(kept)))
    return fields


def assert_ranks_get_their_fields(scene, batch, samples):
    """`batch` has the field `index`, into the samples. Only hashes come back, so that no field reaches the driver."""
    wanted = wanted_fields(samples)

    def digest(*arrays):
        from hashlib import sha256

        return [(array.shape, str(array.dtype), sha256(array.tobytes()).hexdigest()) for array in arrays]

    def read(rank, batches):
        sequences = [batch.select(torch.tensor([at])) for batch in batches for at in range(len(batch))]
        return {int(one["index"]): digest(one.routes.numpy(), one["kept_ids"].numpy()) for one in sequences}

    answers = scene.dispatcher.run(batch, read)
    first, second = answers.of_shards
    assert answers.of_all_ranks == [first, first, second, second] and first and second
    assert first | second == {index: digest(*wanted[index]) for index in batch["index"].tolist()}


def indexed_batch(samples):
    return to_batch(samples, 0).with_sequence_fields(index=torch.arange(len(samples)))


def tcp_bytes_received():
    """By each of this process's open connections."""
    received = Counter()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # it has closed, or is not TCP
            if link.is_socket():
                with socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                    about = duplicate.getsockopt(socket.SOL_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
                (received[link.readlink()],) = BYTES_RECEIVED.unpack(about)
    return received


@contextmanager
def counting_bytes():
    """Those that come to this process by either way: on a connection, or as an object that it opens."""
    worker = ray._private.worker.global_worker
    deserialize = worker.deserialize_objects
    count, before = SimpleNamespace(bytes=0), tcp_bytes_received()

    def counting(objects, *arguments, **options):
        count.bytes += sum(len(one[0]) for one in objects if one[0] is not None)
        return deserialize(objects, *arguments, **options)

    with patch.object(worker, "deserialize_objects", counting):
        yield count
    count.bytes += (tcp_bytes_received() - before).total()


def teach(rank, batches):
    """A log-prob that is each response token's own id, less its column."""
    tokens = torch.cat([batch.tokens[batch.is_response] for batch in batches])
    return [tokens[:, None] - torch.arange(256.0)] if rank.shard().returns_results else []


def is_taught(rank, batches):
    return all(
        batch.to("cpu")["teacher_logprobs"].equal(batch.tokens[batch.is_response, None] - torch.arange(256.0))
        for batch in batches
    )


@pytest.mark.parametrize("tokens", [90, 400], ids=["small enough for a reply", "large"])
def test_no_route_kept_set_or_teachers_logprob_reaches_the_driver(scene, tokens):
    teacher = Dispatcher(stand_ins.start_ranks(scene.ranks.processes[:1], 2, 1, "teacher"), scene.recipe)
    assert all(scene.dispatcher.run(Batch.from_sequences([[1]], [[2]]), lambda *_: True).of_all_ranks)  # imports
    with counting_bytes() as count:
        samples = generate(scene, [tokens], groups=4)
        batch = indexed_batch(samples)
        (logprobs,) = teacher.run_and_store(batch, teach, fields=1)
        batch = with_advantages(batch.with_token_fields(teacher_logprobs=logprobs), scene.recipe)
        (minibatch,) = minibatches(batch, scene.recipe)
        assert len(minibatch) == 8  # each group's middle sample is idle
        assert_ranks_get_their_fields(scene, minibatch, samples)
        assert all(scene.dispatcher.run(minibatch, is_taught).of_all_ranks)
    one_field = batch.response_tokens * 1024
    assert count.bytes < one_field / 2

    with counting_bytes() as count:
        assert len(batch.routes) == len(batch.tokens)
    assert count.bytes > one_field


def test_ray_still_sends_a_small_return_value_to_the_caller(scene):
    """Once it does not, `padded` can go."""
    size = object_store.SMALLEST_STORED_BYTES - 2000
    with counting_bytes() as count:
        (call,) = scene.ranks.rank(0).submit(lambda rank: np.zeros(size, np.uint8))
        ray.wait([call.reference], fetch_local=False)
    assert count.bytes > size


def test_a_token_has_its_first_turns_route_and_a_prompt_its_first_samples_though_that_is_left_out(scene):
    samples = generate(scene, [4, 1, 6])
    assert len({turn.ids[0] for sample in samples for turn in sample.completions}) > 12
    batch = indexed_batch(samples).select(torch.tensor([5, 1, 2, 4]))
    assert_ranks_get_their_fields(scene, batch, samples)


def test_a_user_on_the_driver_gets_tensors_that_can_be_changed_and_saved(scene):
    samples = generate(scene, [4, 3])
    routes, kept_ids = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*wanted_fields(samples), strict=True))
    for make in (copy.copy, copy.deepcopy, dataclasses.replace, lambda batch: pickle.loads(pickle.dumps(batch))):
        batch = make(to_batch(samples, 0))
        torch.testing.assert_close((batch.routes, dict(batch.per_token)["kept_ids"]), (routes, kept_ids))
    assert b"StoredArray" not in pickle.dumps(to_batch(samples, 0))

    batch = to_batch(samples, 0)
    batch["kept_ids"].fill_(-1)
    batch.routes.zero_()
    assert not batch.select(torch.tensor([1])).routes.any() and batch["kept_ids"].max() == -1
    assert dataclasses.replace(to_batch(samples, 0), routes=None).routes is None
    nothing = to_batch(samples, 0).select(torch.tensor([], dtype=torch.long))
    assert (nothing.routes.shape, nothing["kept_ids"].shape) == ((0, *ROUTE_SHAPE), (0, KEPT_WIDTH))


def store_statistics():
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats


def test_a_step_that_is_larger_than_the_store_spills_and_is_freed_as_soon_as_its_batch_goes(scene):
    gc.collect()
    gc.disable()  # a cycle must not be what holds them
    try:
        samples = generate(scene, [5000], groups=4)
        assert_ranks_get_their_fields(scene, indexed_batch(samples), samples)
        assert store_statistics().spilled_bytes_total > 0 and any(scene.at.glob("session_2*/ray_spilled*/*"))
        del samples
        # Less than any one array. A rank may still pin the kilobyte of an earlier test's first call.
        runs.wait_until(lambda: store_statistics().object_store_bytes_used < object_store.SMALLEST_STORED_BYTES, 20)
        runs.wait_until(lambda: not any(scene.at.glob("session_2*/ray_spilled*/*")), 20)
    finally:
        gc.enable()


def test_the_samples_of_an_engine_that_is_killed_in_mid_step_still_train(scene):
    """It dies with one message's arrays held back, and some episodes' first turns over."""

    def die_at_third_message(worker):
        take, messages = worker.take_held_back, iter(range(2))
        worker.engine.step_seconds = 0.1
        worker.take_held_back = lambda: os.kill(os.getpid(), signal.SIGKILL) if next(messages, None) is None else take()

    scene.pool.pause()
    scene.pool.workers.call(die_at_third_message)
    scene.pool.resume()
    samples = generate(scene, [200, 3])
    assert scene.pool.restarts == 1
    assert_ranks_get_their_fields(scene, indexed_batch(samples), samples)


LOSING_A_NODE = """
import os, secrets, sys
from contextlib import nullcontext
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
import pytest, ray
from nemo_rl_mg.commands.submit import ray_daemons
from nemo_rl_mg.compat import ray_loopback
from nemo_rl_mg.errors import WorkerDied
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.policy.dispatch import Dispatcher
from nemo_rl_mg.rollout.sampler import Sampler
from nemo_rl_mg.rollout.samples import to_batch
from tests.support import stand_ins
from tests.support.workers import recipe_for

model, folder = sys.argv[1:]
recipe = recipe_for(model, "", "generation.backend=vllm")
daemons, find = [], ray_daemons._find_daemons
ray_daemons._find_daemons = lambda scratch: daemons.append(find(scratch)) or daemons[-1]
ray_daemons.watchdog = lambda _: nullcontext()
with ray_daemons.ray_node("127.0.0.1") as head, ray_daemons.ray_node("127.0.0.2", head):
    with ray_loopback.on_loopback():
        ray.init(head)
    here = ray.get_runtime_context().get_node_id()
    on = {node["NodeID"] == here: {"label_selector": {"ray.io/node-id": node["NodeID"]}} for node in ray.nodes()}
    ranks = stand_ins.start_ranks([stand_ins.spawn("rank", folder, **on[True])], 1, 1)
    engine = stand_ins.spawn("engine", folder, **on[False])
    with EnginePool(recipe, lambda _: stand_ins.start_engine(engine, "engine", route_shape=(4, 2))) as pool:
        pool.wait_until_started()
        pool.resume()
        sampler = Sampler(pool, 0)
        early, late = (to_batch(pool.run(stand_ins.roll_out(sampler, 1, 2, 3, [4]), None), 0) for _ in range(2))
    dispatcher = Dispatcher(ranks, recipe)
    assert dispatcher.run(early, lambda rank, batches: sum(len(one.routes) for one in batches)).of_shards == [14]

    address = ray.util.get_node_ip_address()
    daemons[0 if address == "127.0.0.2" else 1]["raylet"].kill()
    with pytest.raises(WorkerDied, match="lost with the node"):
        dispatcher.run(late, lambda rank, batches: None)
    ray.shutdown()
"""


@pytest.mark.slow
def test_arrays_cross_nodes_and_the_loss_of_a_node_counts_as_a_death(small_model, tmp_path):
    if not offline.is_possible():
        pytest.skip("this machine allows no network namespace")
    script = [sys.executable, "-c", LOSING_A_NODE, small_model("qwen3_moe"), tmp_path]
    subprocess.run([*offline.PREFIX, tmp_path / "attempts", *script], check=True, timeout=300)
