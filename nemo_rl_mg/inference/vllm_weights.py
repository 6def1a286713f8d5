"""Replaces the weights of one rank of a vLLM engine, by way of vLLM's own loaders."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.mtp_validation import disable_mtp_completeness_check
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

from nemo_rl_mg.compat.vllm_reload import as_stored_on_meta, begin_reload
from nemo_rl_mg.inference.loader_trace import trace_loader
from nemo_rl_mg.inference.partial_tensor import as_tensor
from nemo_rl_mg.models.families import Family
from nemo_rl_mg.models.names import is_draft
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.progress import mark_progress
from nemo_rl_mg.resharding.plan import Need
from nemo_rl_mg.resharding.slices import Holdings, Received, TensorInfo, all_tensors

DERIVED = ("_scale", "_scale_inv")  # the ends of the names of FP8's scales, which vLLM works out itself


class VllmWeights:
    def __init__(self, model: Any, vllm_config: Any, family: Family, drafter: nn.Module | None = None) -> None:
        """`drafter` is the multi-token prediction layer, which has the model's own embedding and head."""
        self._family = family
        self._policy = model
        self._drafter: Any = drafter
        self._model = model if drafter is None else nn.ModuleDict({"policy": model, "drafter": drafter})
        self._config = vllm_config

    @torch.no_grad()
    def needs(self, tensors: dict[str, TensorInfo]) -> list[Need]:
        # On the meta device, a tied weight is two parameters, of which only the first is loaded.
        every_name = dict(self._model.named_parameters(remove_duplicate=False))
        tied = every_name.keys() - dict(self._model.named_parameters()).keys()
        with as_stored_on_meta(self._model), set_current_vllm_config(self._config):
            parameters = {
                name: parameter
                for name, parameter in self._model.named_parameters()
                if name not in tied and not name.endswith(DERIVED)
            }
            return trace_loader(self._load_plain, tensors, parameters, _padding(self._model))

    def begin(self) -> None:
        self._has_experts_in_place = begin_reload(self._model)

    @torch.no_grad()
    def load(self, weights: Iterator[Received]) -> None:
        with set_current_vllm_config(self._config):
            self._load_plain(self._safe_to_keep(weights))

    @torch.no_grad()
    def finish(self) -> None:
        with set_current_vllm_config(self._config):
            finalize_layerwise_reload(self._model, self._config.model_config)

    def read(self, source: Source) -> None:
        """This rank's slices of a folder, as a sync would bring them. Without a trainer, there is no sync."""
        tensors = {
            name: TensorInfo(view.shape, source.weights[view.source].dtype) for name, view in source.views.items()
        }
        needs = self.needs(all_tensors([Holdings(tensors, [])]))
        device = next(self._model.parameters()).device
        self.begin()
        self.load(_read_need(source, need, device) for need in needs)
        self.finish()

    def _load_plain(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        layers = self._config.model_config.hf_text_config.num_hidden_layers
        for are_drafts, run in itertools.groupby(weights, lambda named: is_draft(named[0], layers)):
            if are_drafts:
                with disable_mtp_completeness_check():  # which wants all the layer's tensors in one call
                    self._drafter.load_weights(run)
            else:
                self._policy.load_weights(self._family.load_into_vllm(self._policy, run))

    def _safe_to_keep(self, weights: Iterator[Received]) -> Iterator[tuple[str, Tensor]]:
        """Copies, since vLLM holds on to a layer's tensors until it has them all, and a bucket's memory is reused."""
        for received in weights:
            is_loaded_at_once = self._has_experts_in_place and ".experts." in received.name
            if not is_loaded_at_once:
                copies = {box: matrix.clone() for box, matrix in received.matrices.items()}
                received = received._replace(matrices=copies)
            yield received.name, as_tensor(received)


def _read_need(source: Source, need: Need, device: torch.device) -> Received:
    name = need[0].name
    with source.reading() as reader:
        matrices = {box: reader.plain(name, box).to(device, copy=True).contiguous() for _, box in need}
    mark_progress()
    return Received(name, source.views[name].shape, matrices)


def _padding(model: nn.Module) -> dict[str, int]:
    """The elements that vLLM adds to a parameter for its kernels' sake, by its name."""
    padding = {}
    for prefix, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding):
            used, padded = layer.shard_indices.num_org_elements, layer.num_embeddings_per_partition
        elif isinstance(layer, RoutedExperts):
            config = layer.moe_config
            used = config.intermediate_size_per_partition_unpadded * config.hidden_dim_unpadded
            padded = config.intermediate_size_per_partition * config.hidden_dim
        else:
            continue
        for name, parameter in layer.named_parameters(prefix, recurse=False):
            padding[name] = parameter.numel() - parameter.numel() * used // padded
    return padding
