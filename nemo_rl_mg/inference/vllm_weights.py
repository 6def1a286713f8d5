"""Replaces the weights of one rank of a vLLM engine, by way of vLLM's own loaders."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

from nemo_rl_mg.compat.vllm_reload import begin_reload
from nemo_rl_mg.errors import RunError


def loadable(names: Iterable[str]) -> set[str]:
    """Parameters, as all of vLLM's loaders would name them. It works out FP8's scales and two of latent attention's."""
    derived = (".W_UV", ".W_UK_T", "_scale", "_scale_inv")
    return {name.replace(".routed_experts.", ".") for name in names if not name.endswith(derived)}


class VllmWeights:
    def __init__(self, model: Any, vllm_config: Any) -> None:
        self._model = model
        self._config = vllm_config

    def begin(self) -> None:
        self._unloaded = loadable(name for name, _ in self._model.named_parameters())
        self._has_experts_in_place = begin_reload(self._model)

    @torch.no_grad()
    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        with set_current_vllm_config(self._config):
            loaded = self._model.load_weights(self._safe_to_keep(weights))
        self._unloaded -= loadable(loaded)

    @torch.no_grad()
    def finish(self) -> None:
        with set_current_vllm_config(self._config):
            finalize_layerwise_reload(self._model, self._config.model_config)
        if self._unloaded:
            raise RunError(f"The engine's {min(self._unloaded)} was not loaded.")

    def _safe_to_keep(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Copies, since vLLM holds on to a layer's tensors until it has them all, and a bucket's memory is reused."""
        for name, tensor in weights:
            is_loaded_at_once = self._has_experts_in_place and ".experts." in name
            yield name, tensor if is_loaded_at_once else tensor.clone()
