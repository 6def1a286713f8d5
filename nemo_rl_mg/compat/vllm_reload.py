"""vLLM's layerwise reload copies each tensor three times. Experts that it keeps as they are stored need only one."""

from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload


def begin_reload(model: torch.nn.Module) -> bool:
    """Returns whether all experts are left out of it, to be loaded in place. FP8 may quantise only some layers'."""
    reloaded = [layer for layer in model.modules() if not _is_loaded_in_place(layer)]
    initialize_layerwise_reload(SimpleNamespace(modules=lambda: reloaded))  # it asks a model only for its modules
    has_experts_in_place = any(map(_is_loaded_in_place, model.modules()))
    has_experts_to_reload = any(isinstance(layer, RoutedExperts) for layer in reloaded)
    return has_experts_in_place and not has_experts_to_reload


def _is_loaded_in_place(layer: torch.nn.Module) -> bool:
    quant_method = getattr(layer, "quant_method", None)
    backend = getattr(quant_method, "unquantized_backend", None)
    return getattr(backend, "name", None) in ("TRITON", "CPU")
