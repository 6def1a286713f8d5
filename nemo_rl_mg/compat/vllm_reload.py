"""vLLM's layerwise reload copies each tensor three times. Experts that it keeps as they are stored need only one."""

from types import SimpleNamespace

import torch
from vllm.model_executor.model_loader.reload import initialize_layerwise_reload


def begin_reload(model: torch.nn.Module) -> bool:
    """Returns whether the experts are left out of it, to be loaded in place."""

    def is_in_place(layer: torch.nn.Module) -> bool:
        backend = getattr(getattr(layer, "quant_method", None), "unquantized_backend", None)
        return getattr(backend, "name", None) in ("TRITON", "CPU")

    initialize_layerwise_reload(SimpleNamespace(modules=lambda: (m for m in model.modules() if not is_in_place(m))))
    return any(map(is_in_place, model.modules()))
