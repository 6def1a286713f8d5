import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels import choice, filters, logprobs, passes, token_logprobs
from tests.support.logprobs import check_cases, kept_by_sorting
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_values_and_gradients_match_a_full_sort_in_float64(ranks):
    def check():
        check_cases(range(140), torch.distributed.group.WORLD)
        logprobs.CHUNK_BYTES, filters.CANDIDATES_AT_ONCE = 4000, 500
        check_cases(range(140, 210), torch.distributed.group.WORLD)

    run_ranks(ranks, check)


def test_a_token_outside_the_kept_set_joins_it_and_is_counted():
    hidden = torch.tensor([[3.0, 2, 1, 0]], requires_grad=True)
    scores = token_logprobs(hidden, torch.eye(4), torch.tensor([2]), top_k=2)
    scores.logprobs.backward()
    assert scores.outside.item()
    assert scores.logprobs.item() == pytest.approx(hidden[0, :3].log_softmax(0)[2].item())
    assert hidden.grad.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "unfiltered": True}, {"top_p": 0.9, "entropy": True}])
def test_no_tensor_of_tokens_by_vocabulary_is_kept(options):
    hidden, weight, saved = torch.randn(256, 4, requires_grad=True), torch.randn(4096, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        scores = token_logprobs(hidden, weight, torch.zeros(256, dtype=torch.long), **options)
    held = [value for chunk in scores.logprobs.grad_fn.chunks for value in vars(chunk).values()]
    saved += [
        part for value in held for part in (value if isinstance(value, tuple) else [value]) if torch.is_tensor(part)
    ]
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved) < 256 * 4096 * 4 / 10


def test_neither_pass_holds_more_than_a_chunk_of_logits(monkeypatch):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result):
                sizes.append(result.untyped_storage().nbytes())
            return result

    sizes = []
    chunk_bytes = 256 * 4096 * 4 // 8
    monkeypatch.setattr(logprobs, "CHUNK_BYTES", chunk_bytes)
    hidden, weight = torch.randn(256, 4, requires_grad=True), torch.randn(4096, 4, requires_grad=True)
    with Recording():
        token_logprobs(hidden, weight, torch.zeros(256, dtype=torch.long)).logprobs.sum().backward()
    assert max(sizes) == chunk_bytes


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2}, {"top_k": 2, "kept_ids": torch.tensor([[0, 1], [-1, -1], [2, 5]])}]
)
def test_given_ids_are_scored_under_the_temperature_alone(options):
    hidden, weight = (
        torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows), requires_grad=True) for rows in (3, 9)
    )
    ids = torch.tensor([[8, 0], [3, 4], [1, 7]])
    found = token_logprobs(
        hidden, weight, torch.tensor([0, 1, 2]), temperature=0.7, top_ids=ids, **options
    ).top_logprobs
    expected = (hidden @ weight.T / 0.7).log_softmax(1).gather(1, ids)
    torch.testing.assert_close(
        *((one, *torch.autograd.grad(one.sum(), (hidden, weight))) for one in (found, expected)), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unfiltered": True, "top_k": 50},
        {"top_k": 50},
        {"top_p": 0.99999},
        {"kept_ids": torch.arange(50).expand(32, 50)},
        {"top_ids": torch.arange(32)[:, None]},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("lead", [9, 12])
def test_bfloat16_keeps_the_gradient_of_a_token_that_is_all_but_certain(options, lead):
    """Each token's logit leads the others by so much, which gives it a probability of 0.993 or 0.9997."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.eye(50) + torch.randn(50, 50, generator=generator) / 64
    inputs = [one.bfloat16().requires_grad_() for one in (torch.eye(32, 50) * lead, weight)]
    targets, factors = torch.arange(32), torch.randn(32, generator=generator)
    scores = token_logprobs(*inputs, targets, **options)
    scored = scores.top_logprobs[:, 0] if "top_ids" in options else scores.unfiltered
    found = torch.autograd.grad((scores.logprobs if scored is None else scored) @ factors, inputs)

    exact = [one.detach().double().requires_grad_() for one in inputs]
    logits = exact[0] @ exact[1].T
    logits = logits + (logits.bfloat16() - logits).detach()
    if "top_p" in options:
        logits = logits.masked_fill(~kept_by_sorting(logits.detach(), None, options["top_p"]), -torch.inf)
    expected = torch.autograd.grad(logits.log_softmax(1).diagonal() @ factors.double(), exact)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() / theirs.norm() < 0.01


@pytest.mark.parametrize("options", [{}, {"entropy": True}, {"unfiltered": True}])
def test_sets_recorded_on_the_host_need_no_value_from_the_device(options):
    """A tensor on the meta device has no values, so whatever would wait for one raises."""
    hidden = torch.empty(16, 8, device="meta", requires_grad=True)
    weight = torch.empty(512, 8, device="meta", requires_grad=True)
    targets = torch.empty(16, dtype=torch.long, device="meta")
    kept_ids = torch.arange(16 * 6).view(16, 6).tril(2) - 1
    scores = token_logprobs(hidden, weight, targets, top_k=5, top_p=0.9, kept_ids=kept_ids, **options)
    sum(field.sum() for field in scores if field is not None and field.requires_grad).backward()
    assert hidden.grad.shape == hidden.shape and weight.grad.shape == weight.shape
    with pytest.raises(NotImplementedError):  # the filter itself does wait
        token_logprobs(hidden, weight, targets, top_k=5, top_p=0.9)


def test_top_k_touches_only_the_kept_rows_in_the_backward_pass():
    hidden, weight = torch.randn(2, 4, requires_grad=True), torch.randn(500, 4, requires_grad=True)
    kept = (hidden @ weight.T).topk(3).indices
    scores = token_logprobs(hidden, weight, kept[:, 0], top_k=3)
    weight.data[~torch.isin(torch.arange(500), kept)] = torch.nan
    scores.logprobs.sum().backward()
    assert hidden.grad.isfinite().all()
    assert weight.grad.any(1).sum() == len(kept.unique())


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": float("nan")},
        {"top_k": -2},
        {"top_k": 1.5},
        {"top_p": 0},
        {"top_p": 1.01},
        {"vocab_size": 9},
    ],
)
def test_a_setting_out_of_range_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        token_logprobs(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([0]), **options)


def test_a_target_among_the_padding_is_refused():
    with pytest.raises(InputError, match="from 0 to 1"):
        token_logprobs(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([2]), vocab_size=2)


def test_the_kernels_import_with_torch_and_triton_alone():
    code = "import sys, nemo_rl_mg.kernels.triton_passes; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"ray", "megatron", "vllm", "pydantic", "transformers", "omegaconf"} & set(modules)


def test_triton_agrees_with_the_reference_in_its_interpreter():
    code = """
import torch
from nemo_rl_mg.kernels import choice, logprobs, triton_passes
from tests.support.logprobs import check_cases
assert choice.checked_triton(torch.device("cpu")) is triton_passes
logprobs.passes_for = lambda device: triton_passes
check_cases(range(140), half=torch.float16)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("architecture", [90, 100])
@pytest.mark.parametrize("kind", ["fp32", "bf16"])
@pytest.mark.parametrize("absent", [(), ("cut_value", "cut_column", "weighted", "slope")])
def test_triton_compiles_for_hopper_and_blackwell(architecture, kind, absent):
    import triton
    from triton.backends.compiler import GPUTarget

    from nemo_rl_mg.kernels import triton_passes

    types = {"logits": f"*{kind}", "stride": "i32", "width": "i32", "scale": "fp32", "cut_column": "*i64"}
    for kernel in (triton_passes.moments_kernel, triton_passes.gradient_kernel):
        constants = {name: None for name in absent if name in kernel.arg_names} | {"BLOCK": triton_passes.BLOCK}
        signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled = triton.compile(
            source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": triton_passes.WARPS}
        )
        assert compiled.asm["cubin"]


def test_kernels_that_cannot_run_fall_back_with_a_warning():
    with pytest.warns(UserWarning, match="failed their check"):
        assert choice.checked_triton(torch.device("cpu")) is passes
