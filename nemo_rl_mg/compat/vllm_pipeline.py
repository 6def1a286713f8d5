"""Mends pipeline parallelism under vLLM's external launcher, where every rank has a scheduler of its own.

Those schedulers must all make the same choices, but vLLM lets each see only its own stage. This imports vLLM.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCaptureSource,
    bind_routed_experts_capturer,
)
from vllm.outputs import CompletionOutput
from vllm.platforms import current_platform
from vllm.v1.executor import abstract
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

from nemo_rl_mg.errors import InputError

# A key of vLLM's `additional_config`, in the place of `enable_return_routed_experts`, which it refuses with stages.
RETURNS_ROUTES = "return_routed_experts_of_stage"

# What vLLM sets in its `CacheConfig` once it knows the attention back end.
PAGE_SIZES = ("block_size", "mamba_block_size", "mamba_page_size_padded", "skip_page_size_padded")


def install() -> None:
    """For a process whose engines all have several stages."""
    abstract.ExecutorWithExternalLauncher = StageExecutor
    # vLLM queues a batch for each stage, though under this launcher all stages wait for the logits of each. A weight
    # sync drops the queued tokens, but the earlier stages keep them, and so fall out of step with the last.
    VllmConfig.max_concurrent_batches = 1


class StageExecutor(ExecutorWithExternalLauncher):
    """Reports every stage's layers, as an executor with one scheduler does, so that all plan the same KV cache.

    Otherwise a stage with fewer layers has more blocks, and runs requests that the others have put off.
    """

    def _init_executor(self) -> None:
        super()._init_executor()
        self._share_page_sizes()
        if self.vllm_config.additional_config.get(RETURNS_ROUTES):
            self._record_routes()

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        (own,) = super().get_kv_cache_specs()
        specs = _from_each_stage(own)
        if not all(specs):
            raise InputError(
                f"generation.pipeline_parallel is {len(specs)}, which leaves stage {specs.index({})} with no attention "
                "or recurrent layer. vLLM needs one in each."
            )
        return specs

    def determine_available_memory(self) -> list[int]:
        (least_of_any_rank,) = super().determine_available_memory()
        return [least_of_any_rank] * get_pp_group().world_size

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        super().initialize_from_config([kv_cache_configs[get_pp_group().rank_in_group]])

    def compile_or_warm_up_model(self) -> None:
        """Only a warm-up makes the buffers for what the stage before sends, and the CPU's worker skips it."""
        super().compile_or_warm_up_model()
        runner = self.driver_worker.model_runner
        if runner.intermediate_tensors is None and not get_pp_group().is_first_rank:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=runner.device
            )

    def _share_page_sizes(self) -> None:
        """A hybrid's pages are sized to suit its attention, which a stage of only recurrent layers does not do."""
        has_attention = current_platform._find_non_ssm_backend(self.vllm_config) is not None
        own = {name: getattr(self.cache_config, name) for name in PAGE_SIZES} if has_attention else {}
        sizes: dict[str, int | None] = next(filter(None, _from_each_stage(own)), {})
        for name, size in sizes.items():
            setattr(self.cache_config, name, size)

    def _record_routes(self) -> None:
        """Once vLLM has checked its config. The stage records its own layers' routes, and 0 for the other layers."""
        from vllm.v1.worker import gpu_model_runner  # not before the CPU's worker, which patches what this imports

        self.model_config.enable_return_routed_experts = True
        gpu_model_runner.bind_routed_experts_capturer = _bind_routers_if_any


def join_routes(outputs: list[CompletionOutput]) -> None:
    """Every stage calls it with the same requests' outputs, whose routes [tokens, layers, top-k] are its own layers'.

    The first stage's first rank is given those of all layers. The others are left with none, rather than with some.
    """
    own = [output.routed_experts for output in outputs]
    for output in outputs:
        output.routed_experts = None
    if get_tp_group().rank_in_group != 0:
        return

    stages = get_pp_group()
    joined = np.concatenate(own)
    # Only one stage has anything but 0 in any place, so bytes add up as the ids do. gloo has no unsigned 16-bit type.
    dist.reduce(torch.from_numpy(joined.view(np.uint8)), dst=stages.first_rank, group=stages.cpu_group)
    if stages.is_first_rank:
        ends = np.cumsum([len(routes) for routes in own])
        for output, routes in zip(outputs, np.split(joined, ends[:-1]), strict=True):
            output.routed_experts = routes


def _from_each_stage(own: Any) -> list[Any]:
    stages = get_pp_group()
    gathered: list[Any] = [None] * stages.world_size
    dist.all_gather_object(gathered, own, group=stages.cpu_group)
    return gathered


def _bind_routers_if_any(model: torch.nn.Module, capturer: Any) -> None:
    """vLLM refuses a model with no router, which is what a stage of only dense layers looks like."""
    if any(isinstance(module, MoERunner | RoutedExpertsCaptureSource) for module in model.modules()):
        bind_routed_experts_capturer(model, capturer)
