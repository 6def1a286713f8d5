"""Calls flash-linear-attention's real kernels as our layers and Megatron's do. It is a script, since Triton reads
its mode at import: `interpret` checks their values, and an architecture such as `90` compiles them for that."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from nemo_rl_mg.compat import gpu_packages
from nemo_rl_mg.compat.simulated_gpu import fla as stand_ins

LENGTHS = [2, 70, 9]  # one is shorter than the convolution, and one is longer than a chunk
BOUNDS = torch.tensor([0, 2, 72, 81], dtype=torch.int32)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def with_gradients(function, inputs):
    output = function(*inputs)
    factors = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, factors)


def mamba_inputs(heads, head_size, state_size, groups, dtype):
    channels = heads * head_size + 2 * groups * state_size
    projected = random(1, sum(LENGTHS), heads * head_size + channels + heads, dtype=dtype)
    decay = (-torch.rand(heads)).requires_grad_()
    return (
        projected,
        random(channels, 4, dtype=dtype),
        random(channels, dtype=dtype),
        random(heads),
        decay,
        random(heads),
    )


def mamba_by_its_definition(projected, conv_weight, conv_bias, dt_bias, A, D, head_size=16, state_size=16, groups=2):
    outputs, heads = [], len(A)
    for sequence in projected[0].split(LENGTHS):
        gate, xbc, dt = sequence.split([heads * head_size, len(conv_bias), heads], 1)
        xbc = F.silu(F.conv1d(F.pad(xbc.T, (3, 0)), conv_weight[:, None], conv_bias, groups=len(conv_bias))).T
        state = torch.zeros(heads, head_size, state_size)
        for token, step, token_gate in zip(xbc, F.softplus(dt + dt_bias), gate, strict=True):
            x, b, c = token.split([heads * head_size, groups * state_size, groups * state_size])
            x, step = x.view(heads, -1, 1), step[:, None, None]
            b, c = (one.view(groups, 1, -1).repeat_interleave(heads // groups, 0) for one in (b, c))
            state = (step * A[:, None, None]).exp() * state + step * x * b
            outputs.append(((state * c).sum(2) + D[:, None] * x[..., 0]).flatten() * F.silu(token_gate))
    return torch.stack(outputs)[None]


def our_mamba(head_size, state_size, groups):
    from nemo_rl_mg.models.portable.mamba import ConvolutionAndScan

    return lambda *inputs: ConvolutionAndScan(head_size, state_size).in_triton(*inputs, ngroups=groups, bounds=BOUNDS)


def delta_net_inputs(size, dtype):
    q, k, v = (random(1, sum(LENGTHS), 2, size, dtype=dtype) for _ in range(3))
    return q, k, v, random(1, sum(LENGTHS), 2), random(1, sum(LENGTHS), 2)


def delta_net(rule, l2norm):
    return lambda q, k, v, g, beta: rule(
        q=l2norm(q), k=l2norm(k), v=v, g=-F.softplus(g), beta=beta.sigmoid(), cu_seqlens=BOUNDS
    )[0]


def real_delta_net():
    from fla.modules.l2norm import l2norm
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return delta_net(chunk_gated_delta_rule, l2norm)


def transformers_delta_rule(cu_seqlens, **inputs):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule as rule

    pieces = zip(*(one.split(LENGTHS, 1) for one in inputs.values()), strict=True)
    plain = getattr(rule, "__wrapped__", rule)
    return torch.cat([plain(*piece, initial_state=None, output_final_state=False)[0] for piece in pieces], 1), None


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm(), ((one - other).norm(), other.norm())


def interpret():
    from fla.ops.common import chunk_delta_h
    from triton.runtime.interpreter import _implicit_cvt

    from nemo_rl_mg.models.portable import mamba

    # That kernel converts its loop's counter, which in the interpreter would be a plain int.
    chunk_delta_h.range = lambda *bounds: map(_implicit_cvt, range(*bounds))
    mamba.MOST_ELEMENTS = 4000  # so that it goes in parts, as a very long sequence does
    inputs = mamba_inputs(4, 16, 16, 2, torch.float32)
    expected = with_gradients(mamba_by_its_definition, inputs)
    assert_close(with_gradients(our_mamba(16, 16, 2), inputs), expected)
    with (
        patch.object(stand_ins, "require_gpu", lambda *_: None),
        patch("fla.ops.simple_gla.chunk_simple_gla", stand_ins.chunk_simple_gla),
        patch("fla.modules.convolution.causal_conv1d", stand_ins.causal_conv1d),
    ):
        assert_close(with_gradients(our_mamba(16, 16, 2), inputs), expected)

        inputs = delta_net_inputs(16, torch.float32)
        expected = with_gradients(delta_net(transformers_delta_rule, lambda x: F.normalize(x, dim=-1)), inputs)
        assert_close(with_gradients(real_delta_net(), inputs), expected)
        assert_close(with_gradients(delta_net(stand_ins.chunk_gated_delta_rule, stand_ins.l2norm), inputs), expected)


def compile_for(architecture):
    """At the sizes of Nemotron Nano's and Qwen3-Next's heads. Nothing is launched, so the values mean nothing."""
    # Before there is a driver, which they would ask for a GPU's name.
    import fla.ops.gated_delta_rule
    import fla.ops.simple_gla  # noqa: F401

    target, compiled, run = GPUTarget("cuda", architecture, 32), set(), JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *arguments, warmup, **options):
        assert run(self, *arguments, warmup=True, **options).asm["cubin"]
        compiled.add(self.fn.__name__)

    JITFunction.run = compile_only
    with_gradients(our_mamba(80, 128, 2), mamba_inputs(4, 80, 128, 2, torch.bfloat16))
    with_gradients(real_delta_net(), delta_net_inputs(128, torch.bfloat16))
    print(*sorted(compiled))


def keep_one_configuration(self, *arguments, real=Autotuner.__init__, **options):
    """Choosing among them would need a GPU to time them on."""
    real(self, *arguments, **options)
    self.configs = self.configs[:1]


if __name__ == "__main__":
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.manual_seed(0)
    Autotuner.__init__ = keep_one_configuration
    gpu_packages.use_fla()
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[1]))
