"""What a rehearsal runs on."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from nemo_rl_mg.compat import simulated_gpu
from nemo_rl_mg.errors import InputError

MOST_RANKS = 8
MOST_DEVICES = MOST_RANKS + 4  # with a dedicated replica of the engine

CANNOT_CHECK = {
    "cpu": "A CPU can't check the real weights, learning, speed, bfloat16, GPU kernels, NCCL, several nodes, "
    "and memory in practice.",
    "simulated": "A simulated GPU can't check the real weights, learning, speed, the GPU's own kernels, FP8, "
    "races between streams, several nodes, and memory in practice.",
    "cuda": "A small model can't check the real weights, learning, speed, several nodes, and memory in practice.",
}


@dataclass(frozen=True)
class Machine:
    device: str = "cpu"  # or "simulated", or "cuda"

    @property
    def has_gpus(self) -> bool:
        """Real or simulated."""
        return self.device != "cpu"

    @property
    def has_real_gpus(self) -> bool:
        return self.device == "cuda"

    def set_up(self) -> AbstractContextManager[None]:
        if self.device == "simulated":
            return simulated_gpu.machine(MOST_DEVICES)
        return nullcontext()

    def devices(self) -> int:
        """The most that it may take."""
        if not self.has_real_gpus:
            return MOST_DEVICES
        import torch

        gpus = torch.accelerator.device_count()
        if gpus == 0:
            raise InputError("--device cuda needs a GPU, and this machine has none. --device simulated needs none.")
        return gpus


CPU = Machine("cpu")
