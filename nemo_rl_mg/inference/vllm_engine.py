"""One rank of a vLLM engine. Each rank is a process of ours, and all run the same scheduler on the same requests."""

import copy
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from vllm import EngineArgs, LLMEngine, SamplingParams, envs
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from nemo_rl_mg.compat import vllm_cpu, vllm_pipeline
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.resolved import ResolvedGeneration
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference import kept_sets
from nemo_rl_mg.inference.requests import KEPT_MARGIN, Capacity, Completion, Request
from nemo_rl_mg.inference.stops import Stops
from nemo_rl_mg.inference.vllm_drafts import LookupProposer, speculative_config
from nemo_rl_mg.inference.vllm_weights import VllmWeights
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.models.source import Source

USAGE = UsageContext.LLM_CLASS  # for the batch limits of `vllm.LLM`, which vLLM sizes by the device
HYBRID_SEQUENCES = 128
AS_MUCH_AS_FITS = -1  # in the KV cache


def engine_arguments(recipe: ResolvedRecipe, folder: Path) -> dict[str, Any]:
    """`folder` has the config of the model, which is built without weights."""
    generation = recipe.generation
    longest_prompt = recipe.data.max_prompt_tokens
    is_hybrid = shape_of(recipe).is_hybrid
    arguments: dict[str, Any] = {
        "model": str(folder),
        "load_format": "dummy",
        "dtype": recipe.model.dtype,
        "seed": recipe.train.seed % 2**32,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # not the model's own sampling defaults
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": generation.tensor_parallel,
        "pipeline_parallel_size": generation.pipeline_parallel,
        "data_parallel_size": generation.data_parallel,
        "enable_expert_parallel": generation.expert_parallel,
        "max_model_len": longest_prompt + generation.max_new_tokens if longest_prompt else AS_MUCH_AS_FITS,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": (generation.top_k or 0) + KEPT_MARGIN,
        "enable_return_routed_experts": generation.replay_routes,
        "disable_log_stats": True,
    }
    if is_hybrid:
        arguments |= {"mamba_ssm_cache_dtype": "float32"}
    if recipe.cluster.device == "cpu":
        arguments |= vllm_cpu.engine_options(is_hybrid)
    else:
        arguments |= {
            "enable_sleep_mode": generation.is_colocated,
            "gpu_memory_utilization": generation.memory_share,
            "moe_backend": "triton",
        }
        if is_hybrid:
            # vLLM won't capture its CUDA graphs with fewer Mamba cache blocks than sequences. A block can take tens of
            # megabytes, so its default of up to 1,024 may not fit, and it counts them only once the model is loaded.
            arguments |= {"max_num_seqs": HYBRID_SEQUENCES}
    if generation.data_parallel > 1:
        arguments |= {"async_scheduling": False}  # a step without tokens would leave the other ranks waiting
    if generation.speculation:
        arguments |= {"speculative_config": speculative_config(recipe)}
    arguments |= generation.vllm
    if generation.pipeline_parallel > 1:
        arguments |= _pipeline_arguments(generation)
    head = {"head_dtype": "float32" if recipe.model.float32_head else "model"}
    arguments |= {"hf_overrides": generation.vllm.get("hf_overrides", {}) | head}
    if "return_sampling_mask" not in arguments:
        arguments |= {"return_sampling_mask": _can_use_sampling_mask(recipe, arguments)}
    return arguments


def _pipeline_arguments(generation: ResolvedGeneration) -> dict[str, Any]:
    routes = {vllm_pipeline.RETURNS_ROUTES: generation.replay_routes}
    return {
        "async_scheduling": False,  # which needs the queue of batches that `vllm_pipeline` takes away
        "enable_return_routed_experts": False,
        "additional_config": generation.vllm.get("additional_config", {}) | routes,
    }


def _can_use_sampling_mask(recipe: ResolvedRecipe, arguments: dict[str, Any]) -> bool:
    """Whether vLLM can report kept sets itself, which spares it a sorted top-k of log-probs for each token."""
    if not recipe.generation.replay_kept_set:
        return False
    # The option is the whole engine's, which then refuses any request without a top-k. Greedy ones are given a top-1.
    if recipe.validation.temperature > 0 and not recipe.validation.top_k:
        return False
    # Only vLLM's own config knows its model runner. Making one changes the nested options, hence the copy.
    config = EngineArgs(**copy.deepcopy(arguments)).create_engine_config(USAGE)
    return bool(
        config.use_v2_model_runner
        and config.speculative_config is None
        and not config.model_config.is_diffusion
        and not config.parallel_config.enable_batch_sharded_sampling
    )


class _Watcher(IncrementalDetokenizer):
    """Sees a request's new tokens after each step, which it counts, and looks for its stop strings.

    vLLM's own `stop` needs a tokenizer in the engine, and would not end at the same token as our other engine.
    """

    def __init__(self, stops: Stops, strings: tuple[str, ...]) -> None:
        super().__init__()
        self._stops = stops
        self._strings = strings
        self.steps = 0

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        """Any text ends the request. A step with drafts gives several tokens, of which later ones are left out."""
        self.steps += bool(new_token_ids)
        for token in new_token_ids:
            self.token_ids.append(token)
            if self._stops.ends(self.token_ids, self._strings):
                return "stopped"
        return None


class VllmEngine:
    def __init__(self, recipe: ResolvedRecipe, stop_ids: set[int], reads_weights: bool = False) -> None:
        source = Source(recipe.model, has_mtp=recipe.drafts_by_mtp)
        self._stops = Stops(recipe, stop_ids)
        self._records_kept_sets = recipe.generation.replay_kept_set
        has_stages = recipe.generation.pipeline_parallel > 1
        self._joins_routes = has_stages and recipe.generation.replay_routes
        if has_stages:
            vllm_pipeline.install()
        # vLLM's external launcher takes its place in the replica from these.
        os.environ["RANK"] = str(torch.distributed.get_rank())
        os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
        folder = source.text_folder(Path(envs.VLLM_CACHE_ROOT, "configs"))  # where an engine can always write
        try:
            arguments = EngineArgs(**engine_arguments(recipe, folder))
            self._engine = LLMEngine.from_engine_args(arguments, USAGE)
        except pydantic.ValidationError as error:  # which Ray could not send to the driver
            raise InputError(f"vLLM refuses this model with these options: {error}") from None
        self.model = self._engine.apply_model(lambda model: model)[0]
        drafter = self._engine.collective_rpc("get_draft_model")[0] if recipe.drafts_by_mtp else None
        if recipe.cluster.device == "cpu":
            for model in filter(None, [self.model, drafter]):
                vllm_cpu.mend_experts(model)
                vllm_cpu.mend_rope(model)
        self.weights = VllmWeights(self.model, self._engine.vllm_config, source.family, drafter)
        if reads_weights:  # in a run, the trainer sends the first weights too
            self.weights.read(source)
        self.config = self._engine.model_config.hf_text_config
        self._kept_widths: dict[int, int] = {}  # of each unfinished request's `kept_ids`; 0 if it records none
        self._watchers: dict[int, _Watcher] = {}
        self._proposer: LookupProposer | None = None
        if recipe.generation.speculation == "lookup":
            (runner,) = self._engine.collective_rpc(lambda worker: worker.model_runner)
            self._proposer = runner.drafter
            runner.drafter.runner = runner
        config = self._engine.vllm_config
        cached_tokens = config.cache_config.kv_cache_size_tokens or math.inf
        self.capacity: Capacity | None = Capacity(config.scheduler_config.max_num_seqs, cached_tokens)

    def add(self, requests: list[Request]) -> None:
        longest = self._engine.model_config.max_model_len
        for request in requests:
            if len(request.prompt) + request.max_new_tokens > longest:
                raise InputError(f"vLLM has room for sequences of {longest} tokens. Set data.max_prompt_tokens to fit.")
            self._kept_widths[request.id] = self._kept_width(request)
            prompt = {"type": "token", "prompt_token_ids": request.prompt.tolist()}
            internal_id = self._engine.add_request(str(request.id), prompt, self._sampling_parameters(request))
            self._watchers[request.id] = _Watcher(self._stops, request.stop)
            self._engine.output_processor.request_states[internal_id].detokenizer = self._watchers[request.id]
            if self._proposer:
                self._proposer.add(request, internal_id)

    def cancel(self, ids: list[int]) -> None:
        unfinished = [request_id for request_id in ids if request_id in self._kept_widths]
        self._engine.abort_request([str(request_id) for request_id in unfinished])
        for request_id in unfinished:
            self._forget(request_id)

    def has_work(self) -> bool:
        return bool(self._engine.has_unfinished_requests())

    def step(self) -> list[Completion]:
        outputs = self._engine.step()
        if outputs and self._joins_routes:
            vllm_pipeline.join_routes([output.outputs[0] for output in outputs])
        return [self._completion(int(output.request_id), output.outputs[0]) for output in outputs]

    def begin_load(self) -> dict[int, int]:
        self._engine.reset_prefix_cache(reset_running_requests=True)
        self.weights.begin()
        states = self._engine.output_processor.request_states.values()
        return {int(state.external_req_id): state.detokenizer.num_output_tokens() for state in states}

    def sleep(self) -> None:
        self._engine.sleep(level=2, mode="keep")

    def wake_weights(self) -> None:
        self._engine.wake_up(["weights"])

    def wake_kv_cache(self) -> None:
        self._engine.wake_up(["kv_cache"])

    def _forget(self, request_id: int) -> None:
        del self._kept_widths[request_id]
        del self._watchers[request_id]
        if self._proposer:
            self._proposer.remove(request_id)

    @property
    def _has_sampling_mask(self) -> bool:
        return bool(self._engine.model_config.return_sampling_mask)

    def _kept_width(self, request: Request) -> int:
        if not (self._records_kept_sets and request.is_trained):
            return 0
        return min((request.sampling.top_k or 0) + KEPT_MARGIN, self.config.vocab_size)

    def _sampling_parameters(self, request: Request) -> SamplingParams:
        temperature = request.sampling.temperature
        top_k = request.sampling.top_k or 0
        top_p = request.sampling.top_p
        if self._has_sampling_mask and temperature == 0:
            temperature, top_k, top_p = 1.0, 1, 1.0  # it refuses greedy requests, and this too takes the likeliest
        return SamplingParams(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=request.seed,
            max_tokens=request.max_new_tokens,
            ignore_eos=True,
            stop_token_ids=sorted(self._stops.ids),
            logprobs=0 if self._has_sampling_mask else self._kept_width(request),  # 0: the sampled token's alone
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _completion(self, request_id: int, output: Any) -> Completion:
        ids = np.array(output.token_ids, np.int32)
        # Its other reports may go on past a stop string. These have, for each token: itself, and then the likeliest.
        reported = len(output.logprobs)
        logprobs = np.array(output.logprobs.logprobs, np.float32).reshape(reported, -1)[: len(ids)]
        routes = output.routed_experts
        if routes is not None:
            routes = routes[: len(routes) - (reported - len(ids))]
        width = self._kept_widths[request_id]
        if width == 0:
            kept = None
        elif self._has_sampling_mask:
            kept = kept_sets.from_sampling_mask(output.sampling_mask.token_ids[: len(ids)], width)
        else:
            top_ids = np.array(output.logprobs.token_ids, np.int32).reshape(reported, -1)[: len(ids)]
            kept = kept_sets.from_top_logprobs(top_ids[:, 1:], logprobs[:, 1:])
        finished = output.finish_reason == "stop"
        steps = self._watchers[request_id].steps
        self._forget(request_id)
        return Completion(request_id, ids, logprobs[:, 0].copy(), finished, kept, routes, decode_steps=steps)
