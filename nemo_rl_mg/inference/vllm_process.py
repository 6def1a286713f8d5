"""Prepares a process to hold a vLLM engine. It runs before vLLM is imported, which reads some variables only once."""

import fcntl
import functools
import logging
import os
import socket
import sysconfig
import tempfile
from pathlib import Path

from nemo_rl_mg.compat import vllm_cpu
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.allocator import disable_expandable_segments

log = logging.getLogger(__name__)

# Each compiler's variable, and its folder in vLLM's cache. FlashInfer is left out: it locks what it builds, so that
# engines wait for one build, and its folder holds the kernels that a user has downloaded for nodes with no network.
COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "DG_JIT_CACHE_DIR": "deep_gemm",
}


def prepare_process(recipe: ResolvedRecipe) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or importing vLLM starts compilers in the background
    if recipe.generation.data_parallel > 1 or recipe.generation.pipeline_parallel > 1:
        # Only the older one keeps idle DP ranks in step with the others, and sends every stage the logits.
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if recipe.cluster.device == "cpu":
        vllm_cpu.install()
    else:
        _prepare_for_gpu()


@functools.cache
def _prepare_for_gpu() -> None:
    _put_scripts_on_path()
    _use_own_compile_caches()
    # Sleep's memory pool can't hold them, and vLLM guards it against only one spelling of one variable. Its all-reduce
    # also opens other ranks' tensors by CUDA handles, so an engine that never sleeps can't have them either.
    disable_expandable_segments()


def _put_scripts_on_path() -> None:
    """Kernels that are built on first use call `ninja`, which is in a virtual environment that nobody activated."""
    scripts = sysconfig.get_path("scripts")
    os.environ["PATH"] = os.pathsep.join([scripts, os.environ.get("PATH", os.defpath)])


def _use_own_compile_caches() -> None:
    """vLLM names its files by rank, and each replica has a rank 0: they would all write the same files at once."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or Path(user_cache, "vllm")).expanduser()
    try:
        own = _claim_folder(root)
    except OSError as error:
        folder = Path(tempfile.mkdtemp(prefix="vllm-cache-"))
        root, own = folder.parent, Path(folder.name)
        log.warning("No later run will reuse what this engine compiles: %s. Set VLLM_CACHE_ROOT elsewhere.", error)

    os.environ["VLLM_CACHE_ROOT"] = str(root / own)
    for variable, name in COMPILER_CACHES.items():
        if parent := os.environ.get(variable):
            os.environ[variable] = str(Path(parent, own))
        else:
            os.environ[variable] = str(root / own / name)


def _claim_folder(root: Path) -> Path:
    """The first of this device's folders that no living process holds, relative to `root`.

    The name has the host in it because some shared file systems lock only within a node. The lock is for two runs on
    one node, each of which numbers its own devices from 0.
    """
    copy = 0
    while True:
        own = Path("engines", socket.gethostname(), f"device-{os.environ['LOCAL_RANK']}-{copy}")
        (root / own).mkdir(parents=True, exist_ok=True)
        lock = os.open(root / own / "lock", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            copy += 1
        else:
            return own  # the lock is never closed: it lasts until the process ends, however that happens
