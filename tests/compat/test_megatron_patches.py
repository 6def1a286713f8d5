"""Each test runs Megatron with a patch and without it, so it fails if the patch is removed or is no longer needed."""

import functools
import importlib
import importlib.util
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from nemo_rl_mg.compat import megatron_cpu, megatron_layers
from nemo_rl_mg.compat.megatron_ddp import wait_for_parameters
from tests.support import agreement, oracle
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, recipe_for


def unpatch(module_name, *names):
    """Gives these names of a module the values that its own source does. Only for a rank, whose process ends."""
    module = importlib.import_module(f"megatron.{module_name}")
    original = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(original)
    for name in names:
        setattr(module, name, getattr(original, name))


def unpatching(module_name, *names):
    return functools.partial(unpatch, module_name, *names)


def skipping(mend):
    return lambda: setattr(megatron_layers, mend, lambda chunk: None)


def unpatch_rotary_embedding():
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    RotaryEmbedding._get_cached_emb = RotaryEmbedding._get_cached_emb.__wrapped__


def unpatch_fsdp_device():
    from megatron.core.distributed.fsdp.mcore_adapter_v1 import MegatronFSDP

    MegatronFSDP.__init__ = MegatronFSDP.__init__.__wrapped__


MIXER = "core.ssm.mamba_mixer"

MAMBA = ("nemotron_h", "context=2")
DELTA_NET = ("qwen3_next", "")
LATENT_ATTENTION = ("deepseek_v3", "tensor=2")
EXPERTS = ("qwen3_moe", "data=2 expert=2")
FSDP = ("llama", "data=2 fully_sharded=true")

# For each patch: a family and a layout that need it, what takes it out, and the error that then comes.
NEEDED = {
    "Mamba without mamba-ssm": (MAMBA, unpatching(MIXER, "HAVE_MAMBA_SSM"), "MambaSSM is not installed"),
    "Mamba's output norm": (MAMBA, unpatching(MIXER, "ExtendedRMSNorm"), "when instantiating MambaMixer"),
    "packed Mamba": (MAMBA, unpatching(MIXER, "_check_mamba_sequence_packing_support"), "import of causal_conv1d"),
    "Mamba's context indices": (
        MAMBA,
        unpatching("core.ssm.mamba_context_parallel", "tex"),
        "Please update Transformer Engine",
    ),
    "the delta net without fla": (
        DELTA_NET,
        unpatching("core.ssm.gated_delta_net.common", "HAVE_FLA"),
        "FLA is not installed",
    ),
    "QuantizedTensor": (
        LATENT_ATTENTION,
        unpatching("core.transformer.multi_latent_attention", "QuantizedTensor"),
        "arg 2 must be a type",
    ),
    "the shared key's gradient": (LATENT_ATTENTION, skipping("_mend_kv_down_projections"), "kv_a_proj_with_mqa"),
    "latent experts": (
        ("nemotron_3", ""),
        unpatching("core.transformer.moe.moe_layer", "HAVE_TE"),
        "latent projections",
    ),
    "experts' biases": (("gpt_oss", ""), skipping("_mend_experts_with_biases"), "modified inplace"),
    "the dispatcher's split sizes": (
        EXPERTS,
        unpatching("core.transformer.moe.token_dispatcher", "maybe_move_tensor_to_cpu"),
        "all_to_all_single",
    ),
    "RoPE's device": (EXPERTS, unpatch_rotary_embedding, "must be int, not torch.device"),
    "FSDP's device": (FSDP, unpatch_fsdp_device, "Invalid device string"),
}


@functools.cache
def check_with_every_patch(folder, layout):
    agreement.check(recipe_for(folder, layout))


@pytest.mark.parametrize("name", NEEDED)
def test_a_worker_matches_transformers_only_with_the_patch(small_model, name):
    (family, layout), take_out, message = NEEDED[name]
    check_with_every_patch(small_model(family), layout)
    recipe = recipe_for(small_model(family), layout)

    def without_it():
        take_out()
        return agreement.measure(Rank(recipe))

    with pytest.raises(Exception, match=message):
        agreement.judge(recipe, run_ranks(recipe.trainer_ranks, without_it)[0])


def test_adapters_can_be_made_only_if_the_bridge_knows_that_transformer_engine_is_missing(small_model):
    recipe = recipe_for(small_model("llama"), "", "model.lora.rank=4")

    def make_adapters():
        assert Rank(recipe).worker.model.adapters is not None
        unpatch("bridge.peft.utils", "HAVE_TE")
        with pytest.raises(TypeError, match="arg 2 must be a type"):
            Rank(recipe)

    run_ranks(1, make_adapters)


def test_only_our_adam_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(small_model, tmp_path):
    recipe = recipe_for(small_model("llama"), "", "optimizer.lr=0.01")

    def difference_after_resuming(folder):
        folder.mkdir()
        first = Rank(recipe)
        for seed in range(2):
            first.update(oracle.random_batch(seed=seed))
        first.worker.start_save(folder)
        first.worker.finish_save()
        first.update(oracle.random_batch(seed=2))
        expected = first.weights()

        resumed = Rank(recipe)
        resumed.worker.load(folder)
        resumed.update(oracle.random_batch(seed=2))
        return max((tensor - expected[name]).abs().max().item() for name, tensor in resumed.weights().items())

    def with_torchs_adam():
        unpatch("core.optimizer", "Adam", "USING_PYTORCH_OPTIMIZER")
        unpatch("core.optimizer.distrib_optimizer", "Adam", "HAVE_APEX_OR_TE", "USING_APEX_OPTIMIZER")
        return difference_after_resuming(tmp_path / "torch")

    assert run_ranks(1, difference_after_resuming, tmp_path / "ours") == [0]
    with pytest.raises(AssertionError, match=r"len\(steps\) == 1"):  # it finds no step count before the first step
        run_ranks(1, with_torchs_adam)


def test_a_weight_that_is_read_without_a_call_is_stale_until_it_is_waited_for():
    def read_twice():
        from megatron.core import parallel_state
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.transformer import TransformerConfig

        parallel_state.initialize_model_parallel()
        linear = torch.nn.Linear(16, 16, bias=False)
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
        )
        DistributedDataParallel(TransformerConfig(num_layers=1, num_attention_heads=1), ddp_config, linear)
        linear.weight.data.fill_(dist.get_rank())  # as after a step, when each rank has only its own shard right
        before = linear.weight.unique().tolist()
        wait_for_parameters(linear)
        return before, linear.weight.unique().tolist()

    assert run_ranks(2, read_twice) == [([0], [0, 1]), ([1], [0, 1])]


def test_the_delta_net_runs_the_hooks_of_its_convolution_only_with_the_patch(small_model):
    recipe = recipe_for(small_model("qwen3_next"))

    def runs_the_hooks():
        rank = Rank(recipe)
        calls = []
        convolution = rank.worker.model.chunks[0].decoder.layers[0].self_attention.conv1d
        convolution.register_forward_pre_hook(lambda module, inputs: calls.append(module))  # as DDP does
        rank.logprobs(oracle.random_batch([(2, 3)]))
        return bool(calls)

    def with_and_without():
        with_it = runs_the_hooks()
        skipping("_mend_gated_delta_nets")()
        return with_it, runs_the_hooks()

    assert run_ranks(1, with_and_without) == [(True, False)]


def test_the_delta_nets_output_norm_is_exported_bit_for_bit_only_with_the_patch(small_model, tmp_path):
    name = "model.layers.0.linear_attn.norm.weight"
    weights = oracle.read_weights(small_model("qwen3_next"))
    weights[name] = weights[name] / 1000  # near 1, subtracting 1 would lose no bits
    shutil.copytree(small_model("qwen3_next"), tmp_path, dirs_exist_ok=True)
    save_file(weights, tmp_path / "model.safetensors")
    recipe = recipe_for(tmp_path)

    def without_it():
        skipping("_mend_gated_delta_nets")()
        return Rank(recipe).weights()[name]

    (ours,) = run_ranks(1, lambda: Rank(recipe).weights()[name])
    (bridges,) = run_ranks(1, without_it)
    assert torch.equal(ours, weights[name])
    assert not torch.equal(bridges, weights[name])


def test_fsdps_tensors_say_that_they_are_on_the_cpu_only_with_the_patch(small_model):
    family, layout = FSDP
    recipe = recipe_for(small_model(family), layout)

    def device_type():
        (optimizer,) = Rank(recipe).worker.optimizer.parts
        return optimizer.get_parameters()[0].device_mesh.device_type

    def without_it():
        unpatch("core.distributed.fsdp.mcore_adapter_v1", "DeviceMesh")
        return device_type()

    assert run_ranks(2, device_type) == ["cpu", "cpu"]
    assert run_ranks(2, without_it) == ["cuda", "cuda"]


def test_a_forked_random_state_leaves_the_main_one_alone_only_with_the_patch():
    def is_left_alone():
        from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

        tracker = CudaRNGStatesTracker()
        tracker.add("other", seed=1)
        torch.manual_seed(0)
        before = torch.get_rng_state()
        with tracker.fork("other"):
            torch.rand(1)
        return torch.equal(torch.get_rng_state(), before)

    def with_and_without():
        with_it = is_left_alone()
        unpatch("core.tensor_parallel.random", "_set_cuda_rng_state")
        return with_it, is_left_alone()

    assert run_ranks(1, with_and_without) == [(True, False)]


def test_an_output_layer_takes_fused_accumulation_without_apex_only_with_the_patch():
    def make_twice():
        from megatron.core import parallel_state
        from megatron.core.tensor_parallel import ColumnParallelLinear
        from megatron.core.transformer import TransformerConfig

        parallel_state.initialize_model_parallel()
        config = TransformerConfig(
            num_layers=1, num_attention_heads=1, gradient_accumulation_fusion=True, use_cpu_initialization=True
        )
        make = functools.partial(ColumnParallelLinear, 4, 4, config=config, init_method=torch.nn.init.zeros_)
        with pytest.raises(RuntimeError, match="gradient_accumulation_fusion"):
            make()
        megatron_layers.allow_fused_accumulation()
        return make().gradient_accumulation_fusion

    assert run_ranks(1, make_twice) == [True]


def test_the_norm_of_a_long_gradient_is_exact_only_with_the_patch():
    def norms():
        from megatron.core.optimizer import clip_grads

        gradient = torch.rand(30_000_000, generator=torch.Generator().manual_seed(0))
        ours = clip_grads.get_grad_norm_fp32([gradient])
        unpatch("core.optimizer.clip_grads", "l2_norm_impl")
        return gradient.double().norm().item(), float(ours), float(clip_grads.get_grad_norm_fp32([gradient]))

    ((exact, ours, megatrons),) = run_ranks(1, norms)
    assert ours == pytest.approx(exact, rel=1e-5)
    assert megatrons != pytest.approx(exact, rel=1e-5)


def test_gloo_gathers_tensors_of_different_sizes_only_with_the_patch():
    def gather():
        own = torch.full((dist.get_rank() + 1,), dist.get_rank())
        outputs = [own.new_empty(1), own.new_empty(2)]
        with pytest.raises((RuntimeError, ValueError), match="size"):
            dist.distributed_c10d.all_gather(outputs, own, dist.group.WORLD)
        dist.all_gather(outputs, own, dist.group.WORLD)
        return [output.tolist() for output in outputs]

    assert run_ranks(2, gather) == [[[0], [1, 1]]] * 2


def test_gloo_gathers_tensors_of_different_types_at_once_only_with_the_patch():
    def gather():
        tensors = [torch.full((4,), dist.get_rank() + 1, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
        outputs = [tensor.new_zeros(8) for tensor in tensors]
        with dist._coalescing_manager(dist.group.WORLD):
            for output, tensor in zip(outputs, tensors, strict=True):
                dist.all_gather_into_tensor(output, tensor, dist.group.WORLD)
        return [output.tolist() for output in outputs]

    def with_and_without():
        ours = gather()
        original = functools.partialmethod(megatron_cpu._gather_at_once)
        setattr(dist.ProcessGroup, megatron_cpu.GATHER_AT_ONCE, original)
        return ours, gather()

    expected = [[1, 1, 1, 1, 2, 2, 2, 2]] * 2
    ours, gloos = run_ranks(2, with_and_without)[0]
    assert ours == expected
    assert gloos != expected


@pytest.mark.parametrize("collective", ["dist_all_gather_func", "dist_reduce_scatter_func"])
def test_a_rank_that_is_alone_starts_no_collective_on_its_buffers_only_with_the_patch(collective):
    def starts_work():
        from megatron.core.distributed import param_and_grad_buffer

        buffer = torch.ones(4)
        work = getattr(param_and_grad_buffer, collective)(buffer, buffer, group=dist.group.WORLD, async_op=True)
        return work is not None

    def with_and_without():
        with_it = starts_work()
        unpatch("core.distributed.param_and_grad_buffer", collective)
        return with_it, starts_work()

    assert run_ranks(1, with_and_without) == [(False, True)]
