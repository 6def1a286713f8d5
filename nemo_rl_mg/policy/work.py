"""The arithmetic that an update needs, and the most that a device can do."""

import math

import torch

from nemo_rl_mg.models.folder import trained_shapes
from nemo_rl_mg.models.model import Model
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


class Work:
    """Counts the matrix products of one forward and one backward pass. Scans and recomputation don't count."""

    def __init__(self, model: Model, device: torch.device) -> None:
        shapes = trained_shapes(model.folder, model.hf_config)
        used = model.config.moe_router_topk / model.shape.experts if model.shape.experts else 0
        self._per_token = sum(
            math.prod(shape) * (used if ".experts." in name else 1)
            for name, shape in shapes.items()
            if ".layers." in name and len(shape) > 1
        )
        self._per_pair = 2 * sum(shape[1] for name, shape in shapes.items() if name.endswith(".o_proj.weight"))
        self._per_score = model.shape.vocab_size * model.shape.hidden_size
        self._passes = 2 if model.adapters else 3  # a frozen weight needs no gradient
        name = torch.get_device_module(device).get_device_name() if device.type != "cpu" and model.config.bf16 else ""
        self.peak_flops = next((peak * 1e12 for kind, peak in PEAK_TERAFLOPS.items() if kind in name), None)

    def count(self, microbatches: list[Microbatch]) -> dict[str, float]:
        computed, attended = (sum(one.work[name] for one in microbatches) for name in ("computed", "attended"))
        scored = sum(one.batch.response_tokens for one in microbatches)
        products = computed * self._per_token + attended * self._per_pair + scored * self._per_score
        passes = self._passes if torch.is_grad_enabled() else 1
        return {"computed_tokens": computed, "flops": 2 * passes * products}
