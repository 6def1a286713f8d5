"""A vLLM replica of several ranks samples what `transformers` scores, in every layout and across nodes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import cloudpickle
import numpy as np
import pytest
import torch
import yaml

from nemo_rl_mg.commands.convert import convert
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.layer_outputs import hugging_face_layers, recording
from nemo_rl_mg.weight_sync import planning
from tests.support import engines, offline, oracle, runs
from tests.support.engines import decode, generate, joined, scored, sync, worker_for
from tests.support.workers import recipe_for

slow = pytest.mark.slow

PROMPTS = [[7, 8, 9]] * 2 + [list(range(10, 40)), [11]] + [[10 + index % 80 for index in range(280)]] * 2
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 20}
HANG_SECONDS = 400
# A block of one layer takes 64 KiB. So a stage of three layers has room for 8, and one of two for 12.
SMALL_CACHE = [f"generation.vllm.kv_cache_memory_bytes={24 * 2**16}", "generation.vllm.enable_prefix_caching=false"]

# In two stages, the dense one has tied embeddings and unequal parts, and the hybrid a stage with no attention.
MODELS = {
    "dense": ("llama", {"num_hidden_layers": 5}),
    "hybrid": ("nemotron_h", {}),
    "moe": ("qwen3_moe", {}),
    "moe of 16-bit ids": ("qwen3_moe", {"num_experts": 272, "num_hidden_layers": 2}),
}
FAMILIES = ["moe", pytest.param("dense", marks=slow), pytest.param("hybrid", marks=slow)]


class Replica:
    """A process for each rank. It builds each model's engine once, and all must have the same layout."""

    def __init__(self, processes, layout):
        self.processes, self.layout = processes, layout

    def recipe(self, folder, *overrides):
        settings = [f"generation.{setting}" for setting in self.layout.split()]
        settings += [f"cluster.devices_per_node={len(self.processes)}", "generation.backend=vllm"]
        settings += ["generation.top_k=20", "generation.max_new_tokens=16", "data.max_prompt_tokens=300"]
        settings += ["generation.vllm.max_num_seqs=16", f"generation.vllm.kv_cache_memory_bytes={2**24}"]
        return recipe_for(folder, "", *settings, *overrides)

    def run(self, function):
        """What `function(rank)` gives on each rank."""
        job = cloudpickle.dumps(function)
        calls = [process.submit(call_on_rank, job) for process in self.processes]
        ended, waiting = wait(calls, HANG_SECONDS, FIRST_EXCEPTION)
        if waiting:  # they would answer the next test's collectives with this one's
            self.end()
        for call in ended:
            call.result()
        assert not waiting, "some ranks hang"
        return [call.result() for call in calls]

    def end(self):
        for process in self.processes:
            for child in (process._processes or {}).values():
                child.kill()
            process.shutdown()


def call_on_rank(job):
    return cloudpickle.loads(job)(torch.distributed.get_rank())


def join_replica(store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    groups.join_world(store, "replica", rank, size, "cpu")
    # `sync` has each rank plan for itself alone, and no rank needs the whole model.
    patch.object(planning, "_check_all_is_needed").start()


@contextmanager
def replica_of(size, layout, folder):
    context = multiprocessing.get_context("spawn")
    processes = [ProcessPoolExecutor(1, context, join_replica, (folder / "store", rank, size)) for rank in range(size)]
    replica = Replica(processes, layout)
    try:
        yield replica
    finally:
        replica.end()


@pytest.fixture(scope="module")
def folder_of(small_model):
    def folder(model, **more):
        family, changes = MODELS[model]
        return small_model(family, **changes, **more)

    return folder


@pytest.fixture(scope="module")
def two_stages(folder_of, tmp_path_factory):
    with replica_of(2, "pipeline_parallel=2", tmp_path_factory.mktemp("replica")) as replica:
        recipe = replica.recipe(folder_of("moe"))  # first, since only an MoE makes all of vLLM's groups
        replica.run(lambda _: bool(worker_for(recipe)))
        yield replica


def routes_of(folder, prompt, completion):
    """[tokens, layers, top-k], sorted. A dense layer has zeros."""
    model, tokens = oracle.load(folder), [*prompt, *completion.ids[:-1]]
    routes = np.zeros((len(tokens), model.config.num_hidden_layers, model.config.num_experts_per_tok), int)

    def record(number, _, inputs):
        routes[:, number] = inputs[1].sort().values

    with ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(partial(record, number)))
        model(torch.tensor([tokens]), use_cache=False)
    return routes


def assert_samples_the_model(folder, prompts, completions, has_routes):
    """Log-probs, kept sets and routes, of completions that were drawn with SAMPLING."""
    np.testing.assert_allclose(joined(completions), scored(folder, prompts, completions, **SAMPLING), atol=1e-4)
    kept = torch.from_numpy(joined(completions, "kept_ids"))
    model, start = oracle.load(folder), 0
    for prompt, one in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([[*prompt, *one.ids[:-1]]]), use_cache=False).logits[0, len(prompt) - 1 :]
        for row, ids in zip(logits, kept[start : start + len(one.ids)], strict=True):
            top = (row / SAMPLING["temperature"]).topk(SAMPLING["top_k"])
            probabilities = top.values.softmax(0)
            nucleus = top.indices[probabilities.cumsum(0) - probabilities < SAMPLING["top_p"]]
            assert sorted(ids[ids >= 0].tolist()) == sorted(nucleus.tolist())
        start += len(one.ids)
        if has_routes:
            np.testing.assert_array_equal(np.sort(one.routes), routes_of(folder, prompt, one))


def sync_midway(recipe, other, prompts):
    """Completions that began under the recipe's weights, and ended under the other folder's."""
    worker = worker_for(recipe)
    early = decode(worker, engines.requests_for(prompts), steps=3)
    sync(worker, oracle.read_weights(other), version=1)
    return sorted(early + decode(worker, []), key=lambda completion: completion.id)


def assert_each_token_is_of_its_version(folder, other, prompts, completions):
    versions = joined(completions, "versions")
    assert set(versions) == {0, 1}
    wanted = np.where(versions, scored(other, prompts, completions), scored(folder, prompts, completions))
    np.testing.assert_allclose(joined(completions), wanted, atol=1e-4)


@pytest.mark.parametrize("model", [*FAMILIES, pytest.param("moe of 16-bit ids", marks=slow)])
def test_two_stages_give_the_logprobs_kept_sets_and_routes_of_the_whole_model(two_stages, folder_of, model):
    recipe = two_stages.recipe(folder := folder_of(model))
    first, last = two_stages.run(lambda _: generate(worker_for(recipe), PROMPTS, **SAMPLING))
    assert_samples_the_model(folder, PROMPTS, first, has_routes=model.startswith("moe"))
    np.testing.assert_array_equal(joined(last, "ids"), joined(first, "ids"))
    assert all(one.routes is None for one in last)


@pytest.mark.parametrize("model", FAMILIES)
def test_requests_in_flight_go_on_in_both_stages_after_new_weights(two_stages, folder_of, model):
    recipe, other = two_stages.recipe(folder := folder_of(model)), folder_of(model, seed=1)
    completions, _ = two_stages.run(lambda _: sync_midway(recipe, other, PROMPTS))
    assert_each_token_is_of_its_version(folder, other, PROMPTS, completions)
    if model == "moe":  # a token's routes are those of the weights that sampled the next token
        for prompt, one in zip(PROMPTS, completions, strict=True):
            is_new = np.pad(one.versions, (len(prompt) - 1, 0))[:, None, None]
            wanted = np.where(is_new, routes_of(other, prompt, one), routes_of(folder, prompt, one))
            np.testing.assert_array_equal(np.sort(one.routes), wanted)


@slow
def test_stages_of_unequal_size_put_off_the_same_requests_when_the_cache_is_full(two_stages, folder_of):
    recipe = two_stages.recipe(folder := folder_of("dense"), *SMALL_CACHE)
    prompts = [[10 + (index * step) % 80 for index in range(250)] for step in range(1, 7)]

    def crowd(_):
        worker = worker_for(recipe)
        return worker.engine._engine.vllm_config.cache_config.num_gpu_blocks, generate(worker, prompts)

    (blocks, completions), (other_blocks, _) = two_stages.run(crowd)
    assert blocks == other_blocks == 8
    np.testing.assert_allclose(joined(completions), scored(folder, prompts, completions), atol=1e-4)


def test_each_stage_gives_the_outputs_of_its_own_layers(two_stages, folder_of):
    recipe, prompt = two_stages.recipe(folder := folder_of("moe")), np.arange(10, 20)
    first, last = two_stages.run(lambda _: worker_for(recipe).layer_outputs(prompt))
    model = oracle.load(folder)
    with torch.no_grad(), recording(hugging_face_layers(model)) as wanted:
        model.base_model(torch.from_numpy(prompt)[None], use_cache=False)
    assert (list(first), list(last)) == ([0, 1, 2], [3, 4])
    torch.testing.assert_close(first | last, wanted, rtol=0, atol=1e-4)


@slow
def test_a_stage_may_have_no_experts(two_stages, small_model):
    router = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # as in DeepSeek's own config. vLLM reads them.
    folder = small_model("deepseek_v3", first_k_dense_replace=2, **router)
    recipe = two_stages.recipe(folder)

    def sample(_):
        from vllm import envs

        with patch.object(envs, "VLLM_MLA_DISABLE", True):  # so that a CPU can run it, with plain attention
            return generate(worker_for(recipe), PROMPTS, **SAMPLING)

    completions, _ = two_stages.run(sample)
    assert_samples_the_model(folder, PROMPTS, completions, has_routes=True)


@slow
def test_a_stage_with_nothing_to_cache_is_refused_by_name(two_stages, small_model):
    recipe = two_stages.recipe(small_model("nemotron_h", hybrid_override_pattern="M*--"))

    def start(_):
        with pytest.raises(InputError, match="pipeline_parallel is 2, which leaves stage 1 with no attention"):
            worker_for(recipe)

    two_stages.run(start)


@contextmanager
def unpatched(owner, name, value):
    """An engine that starts meanwhile has vLLM's own `value` there."""
    from nemo_rl_mg.compat import vllm_pipeline

    with patch.object(vllm_pipeline, "install"), patch.object(owner, name, value):
        yield


@slow
def test_vllms_own_executor_still_plans_each_stage_apart_and_makes_no_buffers_on_a_cpu(two_stages, folder_of):
    recipe = two_stages.recipe(folder_of("dense"), *SMALL_CACHE)

    def start(_):
        from vllm.v1.executor import abstract, uniproc_executor

        with unpatched(abstract, "ExecutorWithExternalLauncher", uniproc_executor.ExecutorWithExternalLauncher):
            engine = engines.new_worker(recipe, {2}).engine._engine
        buffers = engine.model_executor.driver_worker.model_runner.intermediate_tensors
        return engine.vllm_config.cache_config.num_gpu_blocks, buffers

    assert two_stages.run(start) == [(8, None), (12, None)]


@slow
def test_vllm_still_sizes_no_pages_in_a_stage_without_attention(two_stages, folder_of):
    recipe = two_stages.recipe(folder_of("hybrid"))

    def start(_):
        from nemo_rl_mg.compat.vllm_pipeline import StageExecutor

        sizes = []

        def look_and_share(executor, share=StageExecutor._share_page_sizes):
            sizes.append(executor.cache_config.mamba_page_size_padded)
            share(executor)
            sizes.append(executor.cache_config.mamba_page_size_padded)

        with patch.object(StageExecutor, "_share_page_sizes", look_and_share):
            engines.new_worker(recipe, {2})
        return sizes

    (size, _), without_attention = two_stages.run(start)
    assert size and without_attention == [None, size]


@slow
def test_with_vllms_queue_of_batches_a_sync_still_leaves_the_first_stage_a_token_too_many(folder_of, tmp_path):
    """That stage then throws its next sample away. A CPU fails there, since it can't wind its random numbers back."""
    with replica_of(2, "pipeline_parallel=2", tmp_path) as replica:
        recipe, other = replica.recipe(folder_of("dense")), folder_of("dense", seed=1)

        def sample(_):
            worker_for(recipe)
            from vllm.config import VllmConfig

            with unpatched(VllmConfig, "max_concurrent_batches", 2):
                with_queue = recipe.replace(train=recipe.train.replace(seed=7))  # so that a new engine is built
                return sync_midway(with_queue, other, PROMPTS)

        with pytest.raises(RuntimeError, match="CPU Generator does not use offset"):
            replica.run(sample)


def test_vllm_still_refuses_routes_with_stages_and_from_a_stage_without_experts(two_stages, folder_of):
    recipe = two_stages.recipe(folder_of("moe"))

    def ask(_):
        from vllm import EngineArgs
        from vllm.model_executor.layers.fused_moe.routed_experts_capturer import bind_routed_experts_capturer

        from nemo_rl_mg.inference.vllm_engine import engine_arguments

        arguments = engine_arguments(recipe, recipe.model.name) | {"enable_return_routed_experts": True}
        with pytest.raises(ValueError, match="incompatible with pipeline parallelism"):
            EngineArgs(**arguments).create_engine_config()
        with pytest.raises(ValueError, match="No supported MoE router"):
            bind_routed_experts_capturer(torch.nn.Linear(1, 1), None)

    two_stages.run(ask)


def test_stages_are_asked_for_no_sampling_mask_even_where_the_newer_model_runner_could_run(two_stages, folder_of):
    recipe = two_stages.recipe(folder_of("moe"))

    def decisions(_):
        return engines.vllm_config(recipe, has_triton=True).model_config.return_sampling_mask

    assert two_stages.run(decisions) == [False, False]


@slow
@pytest.mark.parametrize(
    ("size", "layout", "model"),
    [
        (4, "pipeline_parallel=2 data_parallel=2 expert_parallel=true", "moe"),
        (4, "pipeline_parallel=2 tensor_parallel=2", "hybrid"),
        (3, "pipeline_parallel=3", "dense"),
        (4, "pipeline_parallel=2 tensor_parallel=2 expert_parallel=true", "moe"),
        (4, "tensor_parallel=2 data_parallel=2 expert_parallel=true", "moe"),
    ],
)
def test_each_dp_rank_samples_the_model_before_and_during_a_sync(folder_of, tmp_path, size, layout, model):
    """The second DP rank has fewer prompts and shorter responses, so it idles while the first decodes."""
    folder, other = folder_of(model), folder_of(model, seed=1)
    shares = [(PROMPTS, 12), (PROMPTS[2:4], 5)]
    with replica_of(size, layout, tmp_path) as replica:
        recipe = replica.recipe(folder)
        generation = recipe.generation

        def sample(rank):
            worker = worker_for(recipe)
            from vllm.distributed import get_dp_group  # only now that the process is prepared

            dp_rank = rank // generation.devices_per_dp_rank
            assert dp_rank == get_dp_group().rank_in_group
            prompts, length = shares[dp_rank]
            return generate(worker, prompts, length, **SAMPLING), sync_midway(recipe, other, prompts)

        results = replica.run(sample)
    for rank, (prompts, _) in zip(generation.reporting_ranks, shares, strict=False):
        before, during = results[rank]
        assert_samples_the_model(folder, prompts, before, has_routes=model.startswith("moe"))
        assert_each_token_is_of_its_version(folder, other, prompts, during)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("pipeline_parallel=3", r"tensor_parallel × pipeline_parallel × data_parallel is 3, .* generator's 8 devices"),
        ("pipeline_parallel=8", "at most the model's 4 layers"),
        ("pipeline_parallel=2 backend=transformers", "pipeline_parallel needs generation.backend=vllm"),
        ("pipeline_parallel=2 vllm.async_scheduling=true", "async_scheduling can't be used with"),
        ("pipeline_parallel=2 vllm.speculative_config.method=ngram", "speculative_config can't be used with"),
        ("vllm.pipeline_parallel_size=2", "decided by generation.pipeline_parallel"),
        ("tensor_parallel=2 data_parallel=4 expert_parallel=true", "is 8, .* none of the model's 4 experts"),
        ("dedicated_devices=6 data_parallel=3", "is 3, which does not divide moe_intermediate_size, 32"),
    ],
)
def test_a_layout_that_vllm_would_fail_in_is_refused_before_it_starts(folder_of, settings, message):
    overrides = [f"generation.{setting}" for setting in ["backend=vllm", *settings.split()]]
    with pytest.raises(InputError, match=message):
        recipe_for(folder_of("moe"), "data=8", *overrides)


@pytest.mark.parametrize(
    ("per_node", "dedicated", "settings", "is_split"),
    [
        (8, 0, "tensor_parallel=4 pipeline_parallel=2 data_parallel=2", False),
        (8, 12, "tensor_parallel=4 pipeline_parallel=3", False),  # from the middle of the first node
        (8, 10, "tensor_parallel=2", False),
        (6, 4, "tensor_parallel=4", False),  # the last node's last four
        (6, 8, "tensor_parallel=4", True),  # 4 to 7
        (6, 0, "tensor_parallel=4", True),
        (2, 0, "tensor_parallel=4", True),
    ],
)
def test_only_a_tensor_group_must_stay_on_a_node(folder_of, per_node, dedicated, settings, is_split):
    overrides = [f"generation.{setting}" for setting in [f"dedicated_devices={dedicated}", *settings.split()]]
    overrides += ["generation.backend=vllm", "cluster.nodes=2", f"cluster.devices_per_node={per_node}"]
    refusal = pytest.raises(InputError, match=f"tensor_parallel is 4, .* between nodes of {per_node} devices")
    with refusal if is_split else nullcontext():
        recipe_for(folder_of("moe"), "", *overrides, here=False)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        (
            "policy: {model_name: a/b}\ndata: {train: {data_path: a.jsonl}}\ncluster: {gpus_per_node: 8}",
            "policy.generation.vllm_cfg.pipeline_parallel_size",
        ),
        (
            "algorithm.adv_estimator=grpo\ndata.train_files=a.parquet\nactor_rollout_ref.model.path=a/b\n"
            "actor_rollout_ref.rollout.n=4",
            "actor_rollout_ref.rollout.pipeline_model_parallel_size",
        ),
    ],
)
def test_the_stages_of_another_trainers_engine_convert(tmp_path, source, key):
    (tmp_path / "source").write_text(source)
    recipe = load_recipe(yaml.safe_load(convert(tmp_path / "source", [f"{key}=2"])))
    assert recipe.generation.pipeline_parallel == 2


# The second node has a /dev/shm of its own, which is how vLLM tells nodes apart.
ON_TWO_NODES = """
import os, secrets, subprocess, sys
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(), VLLM_LOGGING_LEVEL="DEBUG")
from nemo_rl_mg.commands.submit.ray_daemons import ray_node
from tests.support import runs

SECOND_NODE = '''
import subprocess, sys
from nemo_rl_mg.commands.submit.ray_daemons import ray_node
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
with ray_node("127.0.0.2", sys.argv[1]):
    print("up", flush=True)
    sys.stdin.read()
'''
with ray_node("127.0.0.1") as head:
    second_node = ["unshare", "--mount", sys.executable, "-c", SECOND_NODE, head]
    with subprocess.Popen(second_node, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        assert node.stdout.readline() == "up\\n"
        runs.command("train", *sys.argv[1:], f"cluster.address={head}")
"""


@slow
@pytest.mark.parametrize(
    ("per_node", "settings", "node_of_each_rank"),
    [
        # Dedicated devices that start in the middle of a node, with weights that arrive during decoding.
        (2, "generation.pipeline_parallel=3 generation.dedicated_devices=3 train.max_staleness=1", [0, 1, 1]),
        (1, "generation.data_parallel=2 generation.expert_parallel=true parallel.expert=2", [0, 1]),
    ],
)
def test_one_replica_generates_for_a_run_across_two_nodes(folder_of, tmp_path, per_node, settings, node_of_each_rank):
    if not offline.is_possible():
        pytest.skip("this machine allows no network namespace")
    cluster = {"nodes": 2, "devices_per_node": per_node}
    recipe = runs.write_recipe(tmp_path, folder_of("moe"), cluster=cluster, generation={"backend": "vllm"})
    command = [*offline.PREFIX, tmp_path / "attempts", sys.executable, "-c", ON_TWO_NODES, recipe, *settings.split()]
    subprocess.run(command, check=True)

    run = tmp_path / "run"
    steps = runs.steps_of(run)
    assert max(row["train/token_mult_prob_error"] for row in steps if not row["train/staleness_max"]) < 1.001
    assert gap_to_initial_weights(run, folder_of("moe"), step=1) < 1e-4
    assert gap_to_initial_weights(run, folder_of("moe"), step=len(steps)) > 0.05

    trainer_address = (run / "logs/trainer-0.log").read_text().splitlines()[0].split()[-1]
    logs = [(run / f"logs/generator-{rank}.log").read_text() for rank in range(len(node_of_each_rank))]
    assert [int(log.splitlines()[0].split()[-1] != trainer_address) for log in logs] == node_of_each_rank
    assert all("Detected 2 nodes" in log for log in logs)


def gap_to_initial_weights(run, model, step):
    """The mean distance between a step's sampled log-probs and those that `transformers` gives."""
    rows = runs.rollouts(run, step)
    completions = [SimpleNamespace(ids=np.array(row["response_ids"]), logprobs=row["logprobs"]) for row in rows]
    return np.abs(joined(completions) - scored(model, [row["prompt_ids"] for row in rows], completions)).mean()


@slow
def test_stages_that_sleep_pass_a_rehearsal_on_gpus(tmp_path):
    """`--device cuda`, which takes these simulated GPUs for real ones."""
    settings = ["generation.backend=vllm", "parallel.tensor=2", "generation.pipeline_parallel=2", "--device", "cuda"]
    output = runs.command("rehearse", "grpo-small-moe-cpu", *settings, cwd=tmp_path, simulated_gpus=2).stdout
    assert "pass  log-probs" in output and "generation.pipeline_parallel" not in output
