"""Real generator workers, in one helper process: vLLM takes a process over, and is slow to import."""

import functools
import itertools
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import numpy as np
import torch

from nemo_rl_mg.config import ResolvedRecipe, Sampling
from nemo_rl_mg.inference.launch import engine_class
from nemo_rl_mg.inference.partial_tensor import as_tensor
from nemo_rl_mg.inference.requests import Request
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.kernels import token_logprobs
from nemo_rl_mg.resharding.exchange import Exchange, unpack
from nemo_rl_mg.resharding.slices import Box, Holdings, Slice, TensorInfo, matrix_shape
from nemo_rl_mg.resharding.wire import Wire
from nemo_rl_mg.weight_sync.planning import plan_sync, synced_tensors
from nemo_rl_mg.weight_sync.receiver import load_buckets
from tests.support import oracle

IDS = itertools.count()


def call(job):
    return cloudpickle.loads(job)()


@functools.cache
def _worker(recipe):
    recipe = ResolvedRecipe.model_validate_json(recipe)
    if not torch.distributed.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", LOCAL_RANK="0")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return new_worker(recipe, stop_ids={2, 5})


def new_worker(recipe, stop_ids):
    worker = EngineWorker(engine_class(recipe)(recipe, stop_ids, False))
    worker.recipe = recipe
    return worker


def worker_for(recipe):
    """With the weights of the recipe's model, as version 0."""
    worker = _worker(recipe.model_dump_json())
    sync(worker, oracle.plain_weights(recipe.model.name))
    return worker


def buckets_for(engine_weights, recipe, weights, device="cpu", bucket_bytes=20_000):
    """A real plan and exchange within this process, from whole tensors, in buckets so small that they split layers."""
    tensors = {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
    holdings = [Holdings(tensors, [Slice(name, Box.whole(info.shape)) for name, info in tensors.items()])]
    tensors = synced_tensors(recipe, holdings)
    recipe = recipe.replace(generation=recipe.generation.replace(bucket_mib=bucket_bytes / 2**20))
    (schedule,) = plan_sync(recipe, holdings, tensors, [engine_weights.needs(tensors)]).schedules

    def read(name, box):
        return box.of(weights[name].view(matrix_shape(weights[name].shape)))

    return schedule, Exchange(schedule, Wire(None, 0, 1, torch.device(device))).run(read)


def sync(worker, weights, version=0, **options):
    schedule, arrivals = buckets_for(worker.engine.weights, worker.recipe, weights, **options)
    load_buckets(worker, schedule, arrivals, version, verify=False)


def requests_for(prompts, length=12, **sampling):
    return [
        Request(next(IDS), np.array(ids, np.int32), length, Sampling(**sampling), seed, True)
        for seed, ids in enumerate(prompts)
    ]


def decode(worker, requests, steps=10_000):
    """The completions of these requests and of any under way, in the order of their ids."""
    worker.engine.add(requests)
    completions = []
    for _ in range(steps):
        if not worker.engine.has_work():
            break
        completions += worker.step()
    return sorted(completions, key=lambda completion: completion.id)


def generate(worker, prompts, length=12, **sampling):
    return decode(worker, requests_for(prompts, length, **sampling))


def scored(folder, prompts, completions, **sampling):
    model, parts = oracle.load(folder), []
    for prompt, one in zip(prompts, completions, strict=True):
        hidden = model.base_model(torch.tensor([[*prompt, *one.ids]]), use_cache=False)[0][0, len(prompt) - 1 : -1]
        parts.append(token_logprobs(hidden, model.lm_head.weight, torch.from_numpy(one.ids), **sampling).logprobs)
    return torch.cat(parts).detach().numpy()


def joined(completions, name="logprobs"):
    return np.concatenate([getattr(completion, name) for completion in completions])


def vllm_config(recipe, has_triton=False):
    """What vLLM makes of our arguments. Triton's driver is all that a CPU lacks for choosing the V2 model runner."""
    from vllm import EngineArgs
    from vllm.config import vllm as config_module

    from nemo_rl_mg.inference.vllm_engine import USAGE, engine_arguments

    with patch.object(config_module, "HAS_TRITON", has_triton):
        return EngineArgs(**engine_arguments(recipe, recipe.model.name)).create_engine_config(USAGE)


@contextmanager
def sampling_masks(worker):
    """Has a CPU's engine report masks. We stand in for the V2 runner's kernel; all that follows it is vLLM's own."""
    from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

    engine = worker.engine._engine
    scheduler = engine.engine_core.engine_core.scheduler
    sampler = engine.model_executor.driver_worker.model_runner.sampler.topk_topp_sampler
    update_from_output, masks = scheduler.update_from_output, []

    def record(module, inputs, outputs):
        is_kept = outputs[1].isfinite()
        bits = torch.from_numpy(np.packbits(is_kept.numpy(), axis=1, bitorder="little"))
        no_ids = torch.empty(len(is_kept), 0, dtype=torch.int32)  # so that it reads the bits
        masks.append(SamplingMaskTensors(no_ids, bits, is_kept.sum(1), is_kept.shape[1]).tolists())

    def update_with_masks(scheduled, output):
        if masks:
            output.sampling_masks = masks.pop()
        return update_from_output(scheduled, output)

    with (
        sampler.register_forward_hook(record),
        patch.object(engine.model_config, "return_sampling_mask", True),
        patch.object(engine.model_config, "max_logprobs", 0),  # so that kept sets can come only from the masks
        patch.multiple(scheduler, return_sampling_mask=True, update_from_output=update_with_masks),
    ):
        yield


# vLLM's CPU kernels take only these sizes.
LATENT_HEADS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
DELTA_NET_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LOADABLE = {
    "deepseek_v3": LATENT_HEADS,
    "kimi_k25": LATENT_HEADS,
    "deepseek_v32": LATENT_HEADS | {"index_head_dim": 128},
    "glm_moe_dsa": LATENT_HEADS | {"index_head_dim": 128},
}


def left_unloaded(recipe, weights):
    """vLLM's own model, never run: the parameters that a planned sync leaves a NaN in."""
    worker_for(recipe.replace(generation=recipe.generation.replace(backend="transformers", vllm={})))
    engine_class(recipe)
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.layers.fused_moe import config as experts
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform

    from nemo_rl_mg.inference.vllm_engine import engine_arguments
    from nemo_rl_mg.inference.vllm_weights import VllmWeights
    from nemo_rl_mg.models.source import Source

    backend_for = current_platform.get_attn_backend_cls

    def dense_backend(_, selected, attn_selector_config, **options):
        """A CPU has no sparse one, and no weight depends on which it is."""
        return backend_for(selected, attn_selector_config._replace(use_sparse=False), **options)

    source = Source(recipe.model)
    config = EngineArgs(
        **engine_arguments(recipe, source.text_folder(Path(os.environ["VLLM_CACHE_ROOT"])))
    ).create_engine_config()
    no_kernel = method.UnquantizedMoeBackend.CPU, None  # a CPU has none for some of these experts
    with set_current_vllm_config(config), patch.object(method, "select_unquantized_moe_backend", lambda **_: no_kernel):
        init_distributed_environment(1, 0, local_rank=0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
        with (
            patch.object(experts, "current_platform", wraps=experts.current_platform) as platform,
            patch.object(type(current_platform), "get_attn_backend_cls", classmethod(dense_backend)),
        ):
            platform.is_xpu.return_value = True  # or it refuses to build experts that have no gate
            model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        loader = VllmWeights(model, config, source.family)
        schedule, arrivals = buckets_for(loader, recipe, weights)
        for index, data in arrivals:  # with no reload, which would pack the experts for a kernel
            loader._load_plain((one.name, as_tensor(one)) for one in unpack(schedule.buckets[index], data))
    return [name for name, parameter in model.named_parameters() if parameter.isnan().any()]
