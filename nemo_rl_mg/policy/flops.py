"""The FLOPs that an update needs, and the most that a device can do: the two parts of MFU."""

import math

import torch

from nemo_rl_mg.models.model import Model
from nemo_rl_mg.models.names import is_draft
from nemo_rl_mg.policy.microbatch import Microbatch

# Dense bfloat16, from the makers' data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


class FlopsCounter:
    """Counts the matrix products of one forward and one backward pass. Scans, drafts and recomputation don't."""

    def __init__(self, model: Model) -> None:
        shapes = {name: view.shape for name, view in model.source.views.items()}
        # The share of a layer's experts that a token goes through.
        active_share = model.config.moe_router_topk / model.shape.experts if model.shape.experts else 0
        matrix_sizes: list[float] = []
        attention_width = 0  # heads × head size, summed over the layers
        for name, shape in shapes.items():
            if is_draft(name, model.shape.layers):
                continue
            if ".layers." in name and len(shape) > 1:
                share = active_share if ".experts." in name else 1
                matrix_sizes.append(math.prod(shape) * share)
            if name.endswith(".o_proj.weight"):
                attention_width += shape[1]

        # Multiply-adds of a forward pass.
        self._per_token = sum(matrix_sizes)
        self._per_attention_pair = 2 * attention_width  # the query with the key, and that weight with the value
        self._per_scored_token = model.shape.vocab_size * model.shape.hidden_size
        # Forward, the inputs' gradient, and the weights' gradient, which a frozen weight doesn't need.
        self._training_passes = 2 if model.adapters else 3

    def count(self, microbatches: list[Microbatch]) -> dict[str, float]:
        tokens = sum(microbatch.computed_tokens for microbatch in microbatches)
        pairs = sum(microbatch.attention_pairs for microbatch in microbatches)
        scored = sum(microbatch.batch.response_tokens for microbatch in microbatches)
        multiply_adds = tokens * self._per_token + pairs * self._per_attention_pair + scored * self._per_scored_token
        passes = self._training_passes if torch.is_grad_enabled() else 1
        return {"computed_tokens": tokens, "flops": 2 * passes * multiply_adds}


def peak_flops(model: Model, device: torch.device) -> float | None:
    """In a second. None unless the model is in bfloat16, on a GPU of the table."""
    if device.type == "cpu" or not model.config.bf16:
        return None
    device_name = torch.get_device_module(device).get_device_name()
    for kind, teraflops in PEAK_TERAFLOPS.items():
        if kind in device_name:
            return teraflops * 1e12
    return None
