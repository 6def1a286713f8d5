"""One rank of a vLLM engine. Each rank is a process of ours, and all run the same scheduler on the same requests."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from nemo_rl_mg.compat import vllm_cpu
from nemo_rl_mg.compat.vllm_reload import begin_reload
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.generation.protocol import KEPT_MARGIN, Completion, Request
from nemo_rl_mg.models.resolve import shape_of

USAGE = UsageContext.LLM_CLASS  # for the batch limits of `vllm.LLM`, which vLLM sizes by the device
HYBRID_SEQUENCES = 128


def engine_arguments(recipe: Recipe, folder: Path) -> dict[str, Any]:
    generation, longest, is_hybrid = recipe.generation, recipe.data.max_prompt_tokens, shape_of(recipe).is_hybrid
    arguments = {
        "model": str(folder),
        "load_format": "dummy",  # the trainer sends the first weights too
        "dtype": recipe.model.dtype,
        "seed": recipe.train.seed % 2**32,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # not the model's own sampling defaults
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": generation.tensor_parallel,
        "data_parallel_size": generation.data_parallel,
        "enable_expert_parallel": generation.expert_parallel,
        "max_model_len": longest + generation.max_new_tokens if longest else -1,  # −1: what the cache can hold
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": (generation.top_k or 0) + KEPT_MARGIN,
        "enable_return_routed_experts": generation.replay_routes,
        "disable_log_stats": True,
    }
    if is_hybrid:
        arguments |= {"mamba_ssm_cache_dtype": "float32"}
    if recipe.cluster.device == "cpu":
        # A seeded request whose prefill is split kills the engine there.
        arguments |= {"enable_chunked_prefill": False, "enable_prefix_caching": not is_hybrid}
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
    else:
        arguments |= {
            "enable_sleep_mode": not generation.dedicated_devices,
            "gpu_memory_utilization": generation.memory_share,
            "moe_backend": "triton",
        }
        if is_hybrid:
            # vLLM won't capture its CUDA graphs with fewer Mamba cache blocks than sequences. A block can take tens of
            # megabytes, so its default of up to 1,024 may not fit, and it counts them only once the model is loaded.
            arguments |= {"max_num_seqs": HYBRID_SEQUENCES}
    if generation.data_parallel > 1:
        arguments |= {"async_scheduling": False}  # a step without tokens would leave the other ranks waiting
    arguments |= generation.vllm
    head = {"head_dtype": "float32" if recipe.model.float32_head else "model"}
    return arguments | {"hf_overrides": generation.vllm.get("hf_overrides", {}) | head}


def loadable(names: Iterable[str]) -> set[str]:
    """Parameters, as all of vLLM's loaders would name them. It works out FP8's scales and two of latent attention's."""
    derived = (".W_UV", ".W_UK_T", "_scale", "_scale_inv")
    return {name.replace(".routed_experts.", ".") for name in names if not name.endswith(derived)}


class VllmEngine:
    def __init__(self, recipe: Recipe, folder: Path, stop_ids: set[int]) -> None:
        self._stop_ids, self._records = sorted(stop_ids), recipe.generation.replay_kept_set
        os.environ.update(RANK=str(torch.distributed.get_rank()), WORLD_SIZE=str(torch.distributed.get_world_size()))
        self._engine = LLMEngine.from_engine_args(EngineArgs(**engine_arguments(recipe, folder)), USAGE)
        self.model = self._engine.apply_model(lambda model: model)[0]
        if recipe.cluster.device == "cpu":
            vllm_cpu.mend_experts(self.model)
        self.config = self._engine.model_config.hf_text_config

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            if len(request.prompt) + request.max_new_tokens > (longest := self._engine.model_config.max_model_len):
                raise InputError(f"vLLM has room for sequences of {longest} tokens. Set data.max_prompt_tokens to fit.")
            sampling, records = request.sampling, self._records and request.is_trained
            parameters = SamplingParams(
                temperature=sampling.temperature,
                top_k=sampling.top_k or 0,
                top_p=sampling.top_p,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                ignore_eos=True,
                stop_token_ids=self._stop_ids,
                logprobs=min((sampling.top_k or 0) + KEPT_MARGIN, self.config.vocab_size) if records else 0,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            self._engine.add_request(
                str(request.id), {"type": "token", "prompt_token_ids": request.prompt.tolist()}, parameters
            )

    def has_work(self) -> bool:
        return bool(self._engine.has_unfinished_requests())

    def step(self) -> list[Completion]:
        return [self._completion(int(output.request_id), output.outputs[0]) for output in self._engine.step()]

    def begin_load(self) -> dict[int, int]:
        self._engine.reset_prefix_cache(reset_running_requests=True)
        self._unloaded = loadable(name for name, _ in self.model.named_parameters())
        self._has_experts_in_place = begin_reload(self.model)
        states = self._engine.output_processor.request_states.values()
        return {int(state.external_req_id): state.detokenizer.num_output_tokens() for state in states}

    @torch.no_grad()
    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        with set_current_vllm_config(self._engine.vllm_config):
            # Copies, since vLLM holds on to a layer's tensors until it has them all.
            loaded = self.model.load_weights(
                (name, tensor if self._has_experts_in_place and ".experts." in name else tensor.clone())
                for name, tensor in weights
            )
        self._unloaded -= loadable(loaded)

    @torch.no_grad()
    def end_load(self) -> None:
        with set_current_vllm_config(self._engine.vllm_config):
            finalize_layerwise_reload(self.model, self._engine.model_config)
        if self._unloaded:
            raise RunError(f"The engine's {min(self._unloaded)} was not loaded.")

    def sleep(self) -> None:
        self._engine.sleep(level=2, mode="keep")

    def wake(self, part: str) -> None:
        self._engine.wake_up([part])

    def _completion(self, id_: int, output: Any) -> Completion:
        ids = np.array(output.token_ids, np.int32)
        # For each token: itself, and then the likeliest.
        logprobs = np.array(output.logprobs.logprobs, np.float32).reshape(len(ids), -1)
        kept = None
        if logprobs.shape[1] > 1:
            is_kept = np.isfinite(logprobs[:, 1:])
            is_whole = ~is_kept.all(1, keepdims=True)
            kept = np.where(
                is_kept & is_whole, np.array(output.logprobs.token_ids, np.int32).reshape(len(ids), -1)[:, 1:], -1
            )
        return Completion(id_, ids, logprobs[:, 0].copy(), ids[-1] in self._stop_ids, kept, output.routed_experts)
