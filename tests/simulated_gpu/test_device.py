"""The simulated GPU takes what CUDA takes, and refuses what CUDA refuses."""

import copy
import inspect
import pickle
import re
import sys

import pytest
import torch
from torch.multiprocessing import reductions

from nemo_rl_mg.compat.simulated_gpu.memory import WrongDevice
from tests.support.ranks import run_ranks


def simulated(function, ranks=1):
    return run_ranks(ranks, function, device="simulated")[-1]


def run(source):
    names = {"torch": torch, "copy": copy, "pickle": pickle, "host": torch.ones(3), "index": torch.tensor([0])}
    *statements, expression = source.split("; ")
    exec("\n".join(["gpu = host.cuda()", *statements]), names)
    return str(eval(expression, names).device)


@pytest.mark.parametrize(
    ("source", "device"),
    [
        ("torch.zeros(2, device='cuda')", "cuda:0"),
        ("torch.arange(2, device=gpu.device)", "cuda:0"),
        ("torch.as_tensor([1], device='cuda')", "cuda:0"),
        ("torch.as_tensor(host, device='cuda'); host", "cpu"),
        ("torch.zeros_like(gpu)", "cuda:0"),
        ("gpu.new_tensor([1])", "cuda:0"),
        ("gpu.new_zeros(2, device='cpu')", "cpu"),
        ("torch.tensor([gpu.sum().item()])", "cpu"),
        ("gpu.double()[1:].view(1, 2).data", "cuda:0"),
        ("gpu * host.sum()", "cuda:0"),
        ("gpu[index]", "cuda:0"),
        ("host.copy_(gpu)", "cpu"),
        ("host.to(gpu)", "cuda:0"),
        ("gpu.to('cpu', copy=True)", "cpu"),
        ("copy.deepcopy(gpu)", "cuda:0"),
        ("pickle.loads(pickle.dumps(gpu))", "cuda:0"),
        ("torch.nn.Linear(2, 2).cuda().weight", "cuda:0"),
        ("gpu.requires_grad_().unbind()[0].backward(); gpu.grad", "cuda:0"),
        ("host.requires_grad_().cuda().sum().backward(); host.grad", "cpu"),
        ("torch.cuda.set_device(1); torch.ones(1, device='cuda')", "cuda:1"),
    ],
)
def test_a_result_is_where_cuda_would_put_it(source, device):
    assert simulated(lambda: run(source)) == device


@pytest.mark.parametrize(
    "source",
    [
        "gpu + host",
        "gpu * torch.ones(len(gpu))",
        "gpu + host.to('cuda:1')",
        "host.sum().add_(gpu.sum())",
        "torch.stack([gpu.sum(), host.sum()])",
        "host[index.cuda()]",
        "gpu.index_select(0, index)",
        "gpu.numpy()",
        "gpu.long() @ gpu.long()",
        "gpu.grad = host; gpu",
        "torch.rand(2, device='cuda', generator=torch.Generator())",
        "gpu.untyped_storage().resize_(0); gpu + 1",
        "torch.distributed.all_reduce(host)",
        "torch.distributed.all_reduce(host.to('cuda:1'))",
        "from nemo_rl_mg.kernels.triton_passes import moments; moments(gpu[None], host[:1], 1, None, False)",
        "gpu.requires_grad_().register_hook(lambda gradient: gradient * host); gpu.sum().backward()",
    ],
)
def test_what_cuda_refuses_is_refused(source):
    with pytest.raises(WrongDevice):
        simulated(lambda: run(source))


def test_the_error_names_the_line_that_made_the_stray_tensor():
    def mistake():
        stray = torch.ones(3)
        torch.ones(3, device="cuda") * (stray + 1)

    line = mistake.__code__.co_firstlineno
    with pytest.raises(WrongDevice) as error:
        simulated(mistake)
    assert f", line {line + 2}, mul got" in str(error.value)
    assert re.search(rf"The one on cpu comes from \S+, line {line + 1}\.", str(error.value))


def test_each_rank_has_its_own_gpu_and_a_gloo_group_takes_the_hosts_tensors():
    def sums():
        on_gpu, on_host = torch.ones(1, device="cuda"), torch.ones(1)
        torch.distributed.all_reduce(on_gpu)
        torch.distributed.all_reduce(on_host, group=torch.distributed.new_group(backend="gloo"))
        return str(on_gpu.device), on_gpu.item(), on_host.item()

    assert simulated(sums, ranks=2) == ("cuda:1", 2, 2)


def test_a_handle_has_its_devices_index_where_torchs_own_has():
    place = list(inspect.signature(reductions.rebuild_cuda_tensor).parameters).index("storage_device")
    assert simulated(lambda: reductions.reduce_tensor(torch.ones(1, device="cuda:3"))[1][place]) == 3


def test_a_worker_and_its_tests_need_neither_ray_nor_vllm():
    def imported():
        import benchmarks.layer_specs  # noqa: F401
        import tests.support.agreement  # noqa: F401

        return {"ray", "vllm"} & sys.modules.keys()

    assert not simulated(imported)
