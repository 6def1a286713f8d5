"""`nemo-rl-mg setup --gpu`: builds the `gpu` extra into this environment. It needs compilers, but no GPU."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import requires, version
from pathlib import Path

import psutil
from packaging.requirements import Requirement
from uv import find_uv_bin

from nemo_rl_mg.compat.cache import cache_directory, package_index
from nemo_rl_mg.errors import RunError

# Transformer Engine does not load against the one that torch pins. pyproject.toml has the same override.
CUBLAS = "nvidia-cublas==13.5.1.27"
BUILD_TOOLS = ("setuptools", "wheel", "ninja", "pip")
BYTES_PER_JOB = 6 << 30  # of a compiler, at its peak


@dataclass(frozen=True)
class Part:
    """Each works without the other."""

    name: str
    packages: tuple[str, ...]  # all that go if it does not work
    check: str  # Python that fails unless it works


PARTS = (
    Part(
        "Transformer Engine",
        ("transformer-engine", "transformer-engine-torch", "transformer-engine-cu13"),
        "import torch, transformer_engine.pytorch, megatron.core",  # torch first, since it loads NCCL
    ),
    Part(
        "Mamba's kernels",
        ("mamba-ssm", "causal-conv1d"),
        "from nemo_rl_mg.compat.gpu_packages import import_mamba; import_mamba(); import megatron.core",
    ),
)


def build(part: Part) -> None:
    """A part that fails is taken out again, since a package that can't load would end `import megatron.core`."""
    check = [sys.executable, "-c", part.check]
    if subprocess.run(check, capture_output=True, check=False).returncode == 0:
        return
    log = cache_directory() / f"{part.packages[0]}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"Building {part.name}. Its log is {log}", flush=True)
    overrides = log.with_name("overrides.txt")
    overrides.write_text(f"{CUBLAS}\n")
    # They compile against the installed torch, so their builds can't be isolated.
    install = [*_uv("install"), "--compile-bytecode", "--no-build-isolation", f"--overrides={overrides}"]
    uninstall = [*_uv("uninstall"), *part.packages]
    steps = {
        "Taking out what is there": uninstall,
        "Installing its build tools": [*install, *BUILD_TOOLS],
        "Building it": [*install, f"torch=={version('torch')}", *_requirements(part)],
        "Importing it": check,
    }
    with log.open("w") as file:
        for step, command in steps.items():
            if subprocess.run(command, env=_environment(), stdout=file, stderr=file, check=False).returncode:
                reason = _reason(log)
                subprocess.run(uninstall, stdout=file, stderr=file, check=False)
                raise RunError(f"{part.name}: {step} failed, so the portable layers run instead. From {log}:\n{reason}")


def _uv(command: str) -> list[str]:
    # uv would reuse a wheel that it has built against another torch.
    cache = cache_directory() / f"builds-torch-{version('torch')}"
    return [find_uv_bin(), "pip", command, "--no-config", f"--python={sys.executable}", f"--cache-dir={cache}"]


def _requirements(part: Part) -> list[str]:
    """As our own metadata pins them."""
    declared = map(Requirement, requires("nemo-rl-mg") or [])
    return [str(one).partition(";")[0] for one in declared if one.name in part.packages]


def _environment() -> dict[str, str]:
    nvidia = Path(sysconfig.get_path("purelib"), "nvidia")
    # A CUDA toolkit lacks the headers of cuDNN and NCCL, and may lack cuBLAS's. torch's wheels bring them all.
    headers = [str(nvidia / library / "include") for library in ("cudnn", "nccl", "cu13")]
    jobs = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // BYTES_PER_JOB)
    defaults = {"CUDNN_HOME": str(nvidia / "cudnn"), "MAX_JOBS": str(max(jobs, 1)), "UV_SYSTEM_CERTS": "1"}
    if index := package_index():
        defaults["UV_DEFAULT_INDEX"] = index
    needed = {
        "CPATH": os.pathsep.join(filter(None, [*headers, os.environ.get("CPATH")])),
        "LIBRARY_PATH": os.pathsep.join(filter(None, [str(_linkable_runtime(nvidia)), os.environ.get("LIBRARY_PATH")])),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),  # for ninja
        # Or each looks on GitHub for a wheel.
        "NVTE_PYTORCH_FORCE_BUILD": "TRUE",
        "MAMBA_FORCE_BUILD": "TRUE",
        "CAUSAL_CONV1D_FORCE_BUILD": "TRUE",
        # Only Mamba-1 uses that extension, which takes longer to build than all the rest. Mamba-2 is in Triton.
        "MAMBA_SKIP_CUDA_BUILD": "TRUE",
    }
    return defaults | dict(os.environ) | needed


def _linkable_runtime(nvidia: Path) -> Path:
    """A folder with torch's CUDA runtime under the name that a linker wants.

    torch looks for the toolkit's beside nvcc, and misses it where nvcc on PATH is a wrapper.
    """
    link = cache_directory() / "link" / "libcudart.so"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)  # it may be another environment's
    link.symlink_to(nvidia / "cu13/lib/libcudart.so.13")
    return link.parent


def _reason(log: Path) -> str:
    """A compiler's first errors, which are far above the end of its log, or else the end."""
    lines = [line.strip()[:300] for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line.lower() or "cannot find" in line]
    return "\n".join(f"  {line}" for line in errors[:6] or lines[-6:])
