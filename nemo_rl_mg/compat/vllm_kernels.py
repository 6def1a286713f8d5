"""vLLM's CPU kernels, which its wheel lacks, compiled once from its own source distribution."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from nemo_rl_mg.compat.cache import cache_directory, cached, download
from nemo_rl_mg.errors import RunError

VERSION = "0.30.0"
SHA256 = "5f8f4e890c042ffa1c3e103f81c35e2d96f60a0a175ac43a4adbae7006bef62b"

# vLLM's AVX2 build less oneDNN, which would need a download of its own. The slowest files come first.
SOURCES = (
    "cpu/cpu_attn cpu/sgl-kernels/fla cpu/cpu_fused_moe cpu/torch_bindings cpu/utils cpu/spec_decode_utils "
    "cpu/mamba_cpu cpu/activation cpu/layernorm cpu/mla_decode cpu/pos_encoding moe/dynamic_4bit_int_moe_cpu"
)
FLAGS = (
    "-std=gnu++20 -O2 -fPIC -fopenmp -mf16c -mavx2 "
    "-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C"
)
MOST_JOBS = 4  # each takes up to 3 GB
ONEDNN_CONDITION = "#if defined(__AVX512F__) || defined(__AVX2__) ||"


def library_path() -> Path:
    return cache_directory() / f"vllm-{VERSION}-torch-{version('torch')}-avx2" / "kernels.so"


def build() -> Path:
    """The kernels' shared library, compiled now if the cache lacks it."""
    cached(library_path().parent, _compile)
    return library_path()


def _compile(folder: Path) -> None:
    from torch.utils.cpp_extension import include_paths, library_paths

    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if platform.machine() != "x86_64" or compiler is None:
        raise RunError("vLLM on a CPU needs x86-64 and g++ 12 or later. generation.backend=transformers needs neither.")
    with tempfile.TemporaryDirectory() as scratch:
        root = download("vllm", VERSION, SHA256, Path(scratch)) / "csrc"
        _run(sys.executable, root / "cpu/generate_cpu_attn_dispatch.py")
        bindings = root / "cpu/torch_bindings.cpp"
        without_onednn = bindings.read_text().replace(ONEDNN_CONDITION, "#if defined(__AVX512F__) ||")
        bindings.write_text(without_onednn)
        includes = [f"-I{path}" for path in (root, sysconfig.get_path("include"), *include_paths())]

        def compile_one(name: str) -> Path:
            _run(compiler, *FLAGS.split(), *includes, "-c", root / f"{name}.cpp", "-o", root / f"{name}.o")
            return root / f"{name}.o"

        cores = len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(min(cores, MOST_JOBS)) as pool:
            objects = list(pool.map(compile_one, SOURCES.split()))
        libraries = [*(f"-L{path}" for path in library_paths()), "-lc10", "-ltorch", "-ltorch_cpu"]
        _run(compiler, "-shared", "-fopenmp", *objects, *libraries, "-o", folder / library_path().name)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RunError(f"Building vLLM's CPU kernels failed:\n{result.stderr[-2000:]}")
