"""`nemo-rl-mg setup`"""

import sys
from importlib.metadata import PackageNotFoundError, version

from nemo_rl_mg.cli import gpu_extra
from nemo_rl_mg.compat import bridge, gpu_packages, vllm_kernels
from nemo_rl_mg.compat.simulated_gpu import transformer_engine
from nemo_rl_mg.errors import RunError

PACKAGES = ("nemo-rl-mg", "torch", "megatron-core", "transformers", "vllm", "ray", "transformer-engine", "mamba-ssm")


def set_up(gpu: bool = False) -> None:
    failures = _build_gpu_extra() if gpu else []
    import torch

    for package in PACKAGES:
        try:
            _report(package, version(package))
        except PackageNotFoundError:
            _report(package, "not installed, so the portable layers run. `setup --gpu` builds it")
    _report("megatron-bridge", f"{bridge.VERSION} in {bridge.fetch() or sys.prefix}")
    _report("fla-core", f"{gpu_packages.FLA_VERSION} in {gpu_packages.fetch_fla()}")
    _report("simulated GPU", f"Transformer Engine's Python in {transformer_engine.fetch()}")
    _report("GPUs", gpus := torch.accelerator.device_count())
    if not gpus:
        if not vllm_kernels.library_path().exists():
            print("Compiling vLLM's CPU kernels, which takes about 5 minutes, once.", flush=True)
        try:
            _report("vLLM's CPU kernels", vllm_kernels.build())
        except RunError as error:
            _report("vLLM's CPU kernels", f"not built. {error}")
    if failures:
        raise RunError("\n".join(failures))


def _build_gpu_extra() -> list[str]:
    """What went wrong. One part's failure does not stop the other."""
    failures = []
    for part in gpu_extra.PARTS:
        try:
            gpu_extra.build(part)
        except RunError as error:
            failures.append(str(error))
    return failures


def _report(name: str, state: object) -> None:
    print(f"{name:20}{state}", flush=True)
