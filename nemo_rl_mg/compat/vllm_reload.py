"""What vLLM's layerwise reload lacks.

It copies each tensor three times, where experts that it keeps as they are stored need only one. It has no way to give
up a reload that is half done, and none to run the loaders without loading.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload, layerwise


def begin_reload(model: torch.nn.Module) -> bool:
    """Returns whether all experts are left out of it, to be loaded in place. FP8 may quantise only some layers'."""
    _abandon_reload(model)
    _name_loaders(model)
    reloaded = [layer for layer in model.modules() if not _is_loaded_in_place(layer)]
    initialize_layerwise_reload(SimpleNamespace(modules=lambda: reloaded))  # it asks a model only for its modules
    has_experts_in_place = any(map(_is_loaded_in_place, model.modules()))
    has_experts_to_reload = any(isinstance(layer, RoutedExperts) for layer in reloaded)
    return has_experts_in_place and not has_experts_to_reload


@contextmanager
def as_stored_on_meta(model: torch.nn.Module) -> Iterator[None]:
    """The model's parameters as its loaders expect them, before any quantising or packing, but with no memory."""
    _abandon_reload(model)
    _name_loaders(model)
    initialize_layerwise_reload(SimpleNamespace(modules=model.modules))
    try:
        for layer in model.modules():
            _unwrap_loaders(layer)
        yield
    finally:
        _abandon_reload(model)


def _abandon_reload(model: torch.nn.Module) -> None:
    """Or the next reload would count what a layer has had of this one, and process the layer too early."""
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        if info.can_load() and info.kernel_tensors is not None:
            _unwrap_loaders(layer)
            layerwise._place_kernel_tensors(layer, info)
            info.reset()


def _name_loaders(model: torch.nn.Module) -> None:
    """The reload reads each loader's name, and those of MiniMax's norms have none."""
    for layer in model.modules():
        meta_parameters, _ = layerwise.get_layerwise_info(layer).restore_metadata
        for parameter in (*layer.parameters(recurse=False), *meta_parameters.values()):
            loader = getattr(parameter, "weight_loader", None)
            if isinstance(loader, partial):
                vars(loader)["__name__"] = loader.func.__name__


def _unwrap_loaders(layer: torch.nn.Module) -> None:
    for tensor in layerwise.get_layer_tensors(layer).values():
        if hasattr(tensor, "weight_loader"):
            tensor.weight_loader = layerwise._get_original_loader(tensor)


def _is_loaded_in_place(layer: torch.nn.Module) -> bool:
    quant_method = getattr(layer, "quant_method", None)
    backend = getattr(quant_method, "unquantized_backend", None)
    return getattr(backend, "name", None) in ("TRITON", "CPU")
