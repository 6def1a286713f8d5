"""What a worker does only on a GPU, or differently there."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel

from nemo_rl_mg.algorithms.loss import policy_loss, value_loss
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config.algorithm import Algorithm
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.policy.process import DEVICE_CONNECTIONS, prepare_process
from tests.support import agreement, oracle
from tests.support.layouts import BFLOAT16_GRADIENTS
from tests.support.logprobs import check_cases
from tests.support.ranks import run_ranks
from tests.support.workers import gpu_recipe_for, on_ranks

BOTH_SPECS = pytest.mark.parametrize("layer_spec", ["portable", "transformer_engine"])
FLOAT32 = "model.dtype=float32"
LEARNS = ["optimizer.lr=1e-2", "optimizer.eps=1e-4", "optimizer.weight_decay=0"]


@pytest.mark.parametrize("shares", [True, False])
def test_only_a_tree_takes_the_place_of_transformer_engines_attention(small_model, shares):
    batch = oracle.random_batch()

    def work(rank):
        calls = []
        for module in rank.worker.model.chunks[0].modules():
            if type(module).__name__ == "UnfusedDotProductAttention":
                module.register_forward_pre_hook(lambda *_: calls.append(1))
        return rank.logprobs(batch), len(calls)

    settings = FLOAT32, f"train.share_prompts={shares}", "train.tokens_per_microbatch=200"
    logprobs, calls = on_ranks(gpu_recipe_for(small_model("qwen3"), "transformer_engine", *settings), work)
    assert (calls == 0) == shares
    torch.testing.assert_close(logprobs, agreement.expected(small_model("qwen3"))[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("replays", ["auto", "true"])
def test_the_fused_router_is_refused_where_routes_are_replayed(small_model, replays):
    fused = small_model("qwen3_moe"), "transformer_engine", "model.megatron.moe_router_fusion=true"
    with pytest.raises(InputError, match=r"moe_router_fusion.*replay_routes"):
        gpu_recipe_for(*fused, f"generation.replay_routes={replays}")
    assert gpu_recipe_for(*fused, "generation.replay_routes=false").model.megatron


@BOTH_SPECS
def test_replayed_routes_reach_the_grouped_experts_even_if_one_is_idle(small_model, layer_spec):
    folder, plain = small_model("qwen3_moe", dtype=torch.bfloat16), oracle.random_batch()
    choices = torch.rand(101, 4, 3, generator=torch.Generator().manual_seed(0)).topk(2).indices
    routes = torch.tensor([0, 2, 3])[choices][plain.tokens].short()  # by the token, and never to expert 1
    batch = Batch(plain.tokens, plain.is_response, plain.lengths, plain.groups, {}, plain.per_sequence, routes)
    recipe = gpu_recipe_for(folder, layer_spec, "data=2 expert=2", "generation.replay_routes=true")
    gradients = on_ranks(recipe, lambda rank: rank.gradients(batch))

    def force(queue, gate, inputs, output):
        chosen = next(queue)
        return output[0], output[0].gather(1, chosen).softmax(1), chosen

    model, by_sequence = oracle.load(folder), routes.split(plain.lengths.tolist())
    for index, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(partial(force, iter([own[:, index].long() for own in by_sequence])))
    wanted = oracle.gradients(model, oracle.plain_loss(oracle.scores(model, batch), batch).mean())
    oracle.assert_same_tensors(gradients, wanted, BFLOAT16_GRADIENTS)
    assert not gradients["model.layers.0.mlp.experts.1.up_proj.weight"].any()


def test_a_rank_whose_experts_get_no_tokens_has_its_gradients_in_its_peers_order(small_model):
    """DDP reduces a bucket as soon as it is full, so another order would sum different experts' gradients."""
    plain = oracle.random_batch()
    routes = torch.tensor([0, 1]).expand(len(plain.tokens), 4, 2).short()  # both are the first rank's
    batch = Batch(plain.tokens, plain.is_response, plain.lengths, plain.groups, {}, plain.per_sequence, routes)

    def work(rank):
        order, orders = [], [None, None]
        for name, parameter in rank.worker.model.chunks[0].named_parameters():
            if ".experts." in name:
                parameter.register_hook(lambda _, name=name: order.append(name))
        gradients = rank.gradients(batch)
        torch.distributed.all_gather_object(orders, order)
        return orders, gradients

    recipe = gpu_recipe_for(small_model("qwen3_moe"), "portable", "data=2 expert=2", "generation.replay_routes=true")
    (busy, idle), gradients = on_ranks(recipe, work)
    assert busy and busy == idle
    learns = [gradients[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"].any() for expert in range(4)]
    assert learns == [True, True, False, False]


def operators_of_an_update(rank):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            with torch._C.DisableTorchFunction():  # these calls are torch's own, and name no device
                return func(*args, **kwargs or {})

    names = set()
    with Recording():
        rank.update(oracle.random_batch())
    return names


def test_the_portable_layers_take_flash_attention_and_the_grouped_product(small_model):
    names = on_ranks(gpu_recipe_for(small_model("nemotron_h_moe"), "portable"), operators_of_an_update)
    assert {"_varlen_attn", "_varlen_attn_backward", "_grouped_mm"} <= names
    assert not any("scaled_dot_product" in name for name in names)


@pytest.mark.parametrize("layout", ["", "context=2"])
def test_the_portable_layers_keep_memory_linear_in_the_length(small_model, layout):
    def kept_bytes(rank, length):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            rank.update(oracle.random_batch([(length // 2, length // 2 + 1)] * 2))
        return sum(storages.values())

    recipe = gpu_recipe_for(small_model("llama"), "portable", layout, "train.tokens_per_microbatch=4096")
    short, middle, long = on_ranks(recipe, lambda rank: [kept_bytes(rank, length) for length in (64, 128, 256)])
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.02)


@pytest.mark.parametrize(
    ("family", "fusion"),
    [("qwen3_moe", "bias_activation_fusion"), ("nemotron_h_moe", "use_fused_weighted_squared_relu")],
)
def test_transformer_engine_gets_its_fusions(small_model, family, fusion):
    names = [fusion, "apply_rope_fusion", "moe_permute_fusion", "moe_grouped_gemm", "gradient_accumulation_fusion"]
    recipe = gpu_recipe_for(small_model(family), "transformer_engine")
    assert on_ranks(recipe, lambda rank: [name for name in names if not getattr(rank.worker.model.config, name)]) == []


@pytest.mark.parametrize(
    ("layout", "inherited", "expected"),
    [
        ("tensor=2", None, "1"),
        ("tensor=2", "8", "8"),
        ("data=2", None, None),
        ("context=2", None, None),
        ("data=2 fully_sharded=true", "1", None),
    ],
)
def test_only_tensor_parallelism_gets_one_device_connection(small_model, layout, inherited, expected):
    recipe = gpu_recipe_for(small_model("llama"), "portable", layout)

    def prepare():
        os.environ.pop(DEVICE_CONNECTIONS, None)
        os.environ.update({DEVICE_CONNECTIONS: inherited} if inherited else {})
        prepare_process(recipe)
        return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")

    assert run_ranks(1, prepare, device="simulated") == [expected]


def after_two_updates(folder):
    """The log-probs, by `transformers` and torch's own Adam."""
    model, batch = oracle.load(folder), oracle.random_batch()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        oracle.plain_loss(oracle.scores(model, batch), batch).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return oracle.scores(model, batch).logprobs.detach()


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("qwen3_moe", ("transformer_engine", "data=2 expert=2"), ("portable", "optimizer.on_host=true")),
        ("nemotron_h_moe", ("portable", "data=2 fully_sharded=true"), ("transformer_engine", "tensor=2")),
        ("deepseek_v3", ("portable", ""), ("transformer_engine", "data=2 fully_sharded=true")),
        pytest.param(
            "qwen3_moe",
            ("transformer_engine", "tensor=2 data=2 fully_sharded=true"),
            ("portable", "tensor=2 data=2 expert=2 fully_sharded=true"),
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param(family, ("transformer_engine", layout), ("portable", ""), marks=pytest.mark.slow)
            for family in ("llama", "qwen3_moe", "deepseek_v3", "qwen3_next")
            for layout in ("pipeline=2", "data=2 fully_sharded=true")
        ),
    ],
)
def test_training_goes_on_through_offload_the_reference_and_a_checkpoint_of_the_other_spec(
    small_model, tmp_path, family, first, second
):
    folder, batch = small_model(family), oracle.random_batch()

    def update_and_rest(rank):
        rank.update(batch)
        rank.worker.offload("weights", "optimizer")
        rank.worker.offload()
        return rank.logprobs(batch, reference=True)

    def start(rank):
        reference = update_and_rest(rank)
        rank.worker.start_save(tmp_path)
        rank.worker.finish_save()
        return reference

    def go_on(rank):
        rank.worker.load(tmp_path)
        return update_and_rest(rank), rank.logprobs(batch)

    settings = [FLOAT32, *LEARNS, "algorithm.kl_coef=0.1"]
    first_reference = on_ranks(gpu_recipe_for(folder, *first, *settings), start)
    reference, logprobs = on_ranks(gpu_recipe_for(folder, *second, *settings), go_on)
    for found in (first_reference, reference):
        torch.testing.assert_close(found, agreement.expected(folder)[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(logprobs, after_two_updates(folder), rtol=0, atol=2e-3)


@BOTH_SPECS
@pytest.mark.parametrize("on_host", [False, True])
def test_offload_frees_the_device_into_pinned_buffers_that_are_kept(small_model, layer_spec, on_host):
    def work(rank):
        from nemo_rl_mg.policy import host_copy

        host_copy.BLOCK_BYTES = 1 << 16  # so that tensors straddle blocks
        optimizer, blocks = rank.worker.optimizer, []
        for _ in range(2):
            rank.update(oracle.random_batch())
            before = [tensor.to("cpu", copy=True) for tensor in optimizer.weights() + optimizer.state()]
            rank.worker.offload("weights", "optimizer")
            tensors = optimizer.weights() + optimizer.gradients() + optimizer.state()
            assert not any(tensor.untyped_storage().nbytes() for tensor in tensors if tensor.is_cuda)
            blocks.append([block for copy in rank.worker._offload.copies.values() for block in copy.blocks])
            rank.worker.offload()
            after = [tensor.cpu() for tensor in optimizer.weights() + optimizer.state()]
            assert all(map(torch.equal, before, after))
        assert all(tensor.is_cpu == on_host for tensor in optimizer.state())
        assert blocks[0] and all(one is other and one.is_pinned() for one, other in zip(*blocks, strict=True))

    on_ranks(gpu_recipe_for(small_model("qwen3_moe"), layer_spec, "", *LEARNS, f"optimizer.on_host={on_host}"), work)


@BOTH_SPECS
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "tensor=2 expert=2"),
        ("nemotron_h", ""),
        pytest.param("nemotron_h", "tensor=2 data=2 fully_sharded=true", marks=pytest.mark.slow),
    ],
)
def test_adapters_learn_and_load_in_peft(small_model, tmp_path, layer_spec, family, layout):
    folder, batch = small_model(family), oracle.random_batch()

    def work(rank):
        rank.update(batch)
        rank.worker.export_adapter(tmp_path)
        rank.worker.start_save(tmp_path / "checkpoint")
        rank.worker.finish_save()
        rank.update(batch)
        rank.worker.load(tmp_path / "checkpoint")  # which undoes that update
        return rank.logprobs(batch), rank.logprobs(batch, reference=True)

    logprobs, reference = on_ranks(
        gpu_recipe_for(folder, layer_spec, layout, FLOAT32, "model.lora.rank=4", *LEARNS), work
    )
    adapted = PeftModel.from_pretrained(oracle.load(folder), tmp_path)
    torch.testing.assert_close(logprobs, oracle.scores(adapted, batch).logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(reference, agreement.expected(folder)[0], atol=1e-4, rtol=0)
    assert (logprobs - reference).abs().mean() > 0.01


@BOTH_SPECS
def test_a_critic_learns_its_returns(small_model, layer_spec):
    batch = oracle.random_batch()
    batch = batch.with_token_fields(
        values=torch.zeros(batch.response_tokens), returns=torch.ones(batch.response_tokens)
    )

    loss = partial(value_loss, Algorithm(name="ppo", value_clip=None))
    recipe = gpu_recipe_for(small_model("llama"), layer_spec, "", "optimizer.lr=3e-3")
    first, second = on_ranks(
        recipe, lambda rank: [rank.update(batch, loss)["sums"]["loss"] for _ in range(2)], "critic"
    )
    assert first == pytest.approx(0.5) and second < 0.49


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "cispo"])
def test_a_built_in_loss_has_the_gradient_that_it_has_on_the_host(small_model, name):
    folder, batch, loss = small_model("llama"), oracle.random_batch(), partial(policy_loss, Algorithm(name=name))
    old, tokens = agreement.expected(folder)[0] + 0.1, batch.response_tokens
    fields = {"advantages": batch.spread(batch["advantages"]), "lags": torch.zeros(tokens)}
    batch = Batch(batch.tokens, batch.is_response, batch.lengths, batch.groups)
    batch = batch.with_token_fields(old_logprobs=old, generator_logprobs=old + 0.01, **fields)
    model = oracle.load(folder)
    wanted = oracle.gradients(model, loss(oracle.scores(model, batch), batch)[0].mean())
    found = on_ranks(gpu_recipe_for(folder, "portable", FLOAT32), lambda rank: rank.gradients(batch, loss))
    oracle.assert_same_tensors(found, wanted, 1e-4)


def test_the_log_prob_kernel_keeps_to_the_device_under_every_filter():
    def check():
        from nemo_rl_mg.kernels import choice, triton_passes

        assert choice.passes_for(torch.device("cuda")) is triton_passes
        check_cases(range(70), torch.distributed.group.WORLD, device="cuda")

    run_ranks(2, check, device="simulated")


@BOTH_SPECS
def test_the_benchmark_of_the_layer_specs_runs(tmp_path, layer_spec):
    from benchmarks import layer_specs
    from nemo_rl_mg.commands.rehearse.shrinking import small_config

    folders = layer_specs.write_models(
        tmp_path, [small_config(layer_specs.COMMON | one) for one in layer_specs.MODELS.values()]
    )
    options = SimpleNamespace(tokens=128, repeats=1, lengths=[16])

    def measure():
        counters = {"reset_peak_memory_stats": int, "memory_allocated": int, "max_memory_allocated": int}
        vars(torch.accelerator).update(counters)  # the simulated GPU counts no bytes
        return layer_specs.measure(folders, layer_spec, options, None)

    (results,) = run_ranks(1, measure, device="simulated", layer_spec=layer_spec)
    table = layer_specs.table(layer_specs.MODELS, results, results, options.lengths if layer_spec == "portable" else [])
    assert table.count("| 1.00 |") == len(layer_specs.MODELS)
