"""`setup --gpu`. tools/test-gpu-extra runs the slow tests here in an environment that has the extra."""

import os
import subprocess
import sys
import zipfile

import pytest

from nemo_rl_mg.cli import gpu_extra
from nemo_rl_mg.compat.gpu_packages import is_installed
from nemo_rl_mg.errors import RunError

needs_the_extra = pytest.mark.skipif(
    not (is_installed("transformer_engine") and is_installed("mamba_ssm")), reason="the gpu extra is not installed"
)


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a part into an empty environment, with the real uv, from a folder in the place of an index."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    for name, release in [("torch", gpu_extra.version("torch")), *((tool, "1") for tool in gpu_extra.BUILD_TOOLS)]:
        write_wheel(tmp_path, name, release, "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    monkeypatch.setenv("NEMO_RL_MG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    return lambda: gpu_extra.build(gpu_extra.Part("The kernels", ("mamba-ssm",), "import mamba_ssm"))


def write_wheel(folder, name, release, source):
    stem = f"{name}-{release}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files = [f"{name}.py", *(f"{stem}.dist-info/{file}" for file in ("METADATA", "WHEEL", "RECORD"))]
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{file},,\n" for file in files))


def test_a_broken_part_is_mended_and_one_that_works_stays(build, tmp_path):
    write_wheel(tmp_path, "mamba_ssm", "2.3.1", "")
    build()
    next(tmp_path.glob("venv/lib/*/site-packages/mamba_ssm.py")).unlink()
    build()  # mends it
    for wheel in tmp_path.glob("*.whl"):
        wheel.unlink()
    build()  # has no index, and needs none
    assert python("import mamba_ssm").returncode == 0


def test_a_part_that_does_not_load_says_why_and_is_taken_out(build, tmp_path):
    write_wheel(tmp_path, "mamba_ssm", "2.3.1", "raise OSError('undefined symbol: cublasLtNew')")
    with pytest.raises(RunError, match=r"(?s)Importing it failed.*undefined symbol: cublasLtNew"):
        build()
    assert "No module named 'mamba_ssm'" in python("import torch, mamba_ssm").stderr


def test_a_build_that_fails_gives_the_compilers_error(build, tmp_path):
    source = tmp_path / "mamba_ssm-2.3.1"
    source.mkdir()
    backend = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (source / "pyproject.toml").write_text(backend + '[project]\nname = "mamba-ssm"\nversion = "2.3.1"\n')
    (source / "backend.py").write_text("print('scan.cpp:1: fatal error: cudnn.h: No such file')\nraise SystemExit(1)")
    subprocess.run(["tar", "czf", f"{source.name}.tar.gz", source.name], cwd=tmp_path, check=True)
    with pytest.raises(RunError, match=r"(?s)Building it failed.*fatal error: cudnn.h"):
        build()
    assert "No module named 'mamba_ssm'" in python("import wheel, mamba_ssm").stderr


def test_an_extra_that_does_not_load_is_named_with_the_way_out(tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('undefined symbol: cublasLtNew')")
    result = python("from nemo_rl_mg.compat.gpu_packages import import_extra; import_extra()", cwd=tmp_path)
    assert "does not load: undefined symbol: cublasLtNew" in result.stderr and "layer_spec=portable" in result.stderr


def test_the_checkout_and_the_build_take_the_same_cublas():
    assert f"nvidia-cublas=={gpu_extra.version('nvidia-cublas')}" == gpu_extra.CUBLAS


@pytest.mark.slow
@needs_the_extra
@pytest.mark.parametrize(
    ("missing", "layer_spec", "expected"),
    [
        ((), "transformer_engine", "True TritonMambaSplitConv1dScan"),
        (("mamba_ssm",), "transformer_engine", "True ConvolutionAndScan"),
        (("causal_conv1d",), "transformer_engine", "True ConvolutionAndScan"),
        (("transformer_engine",), "portable", "False ConvolutionAndScan"),
    ],
)
def test_megatron_imports_with_either_part_or_both(missing, layer_spec, expected):
    result = python(f"""
from nemo_rl_mg.compat import gpu_packages
from nemo_rl_mg.models import runtime
gpu_packages.hide(*{missing})
runtime.prepare("cuda", "{layer_spec}")
import nemo_rl_mg.policy.worker
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.ssm import mamba_mixer
print(HAVE_TE, mamba_mixer.TritonMambaSplitConv1dScan.__name__)
""")
    assert result.stdout.strip().endswith(expected), result.stderr[-3000:]


@pytest.mark.slow
@needs_the_extra
def test_a_login_node_trains_on_its_cpu_in_the_same_environment(tmp_path):
    arguments = ["train", "grpo-small-hybrid-cpu", "train.steps=1", f"output.dir={tmp_path}"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    subprocess.run([sys.executable, "-m", "nemo_rl_mg", *arguments], env=hidden, check=True)
    assert (tmp_path / "hf/model.safetensors").exists()
