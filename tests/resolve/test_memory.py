"""A plan, against what real workers hold."""

import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.plan import make_plan
from tests.support import oracle
from tests.support.models import COMMON, MODELS, VOCAB
from tests.support.mtp import WithMtp
from tests.support.ranks import run_ranks
from tests.support.workers import Rank, gpu_recipe_for, recipe_for

BF16 = "model.dtype=bfloat16"
STEP = ["data.max_prompt_tokens=8", "generation.max_new_tokens=25", "train.tokens_per_microbatch=128"]


def bytes_of(tensors):
    """A storage counts once, however many of the tensors are views of it."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


def held(recipe):
    rank = Rank(recipe)
    rank.update(oracle.random_batch())
    weights = [weight for chunk in rank.worker.model.chunks for weight in chunk.parameters()]
    state = []
    for part in rank.worker.optimizer.parts:
        for master, moments in part.optimizer.state.items():
            state += [master, *moments.values()]
    return {
        "weights": bytes_of(weights),
        "gradients": bytes_of(weight.main_grad for weight in weights if weight.requires_grad),
        "optimizer": bytes_of(weights + state) - bytes_of(weights),
    }


def saved_for_backward(recipe):
    """Over the tokens of one micro-batch."""
    rank = Rank(recipe)
    saved = []
    tokens = torch.randint(VOCAB, (4 * recipe.data_parallel, 33), generator=torch.Generator().manual_seed(0))
    batch = Batch.from_sequences(tokens[:, :8], tokens[:, 8:]).with_sequence_fields(advantages=torch.ones(len(tokens)))

    def keep(tensor):
        is_recomputing = torch._C._current_graph_task_id() >= 0  # only a backward pass has a task
        if not is_recomputing:
            saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        rank.update(batch)
    weights = [weight for chunk in rank.worker.model.chunks for weight in chunk.parameters()]
    return bytes_of(weights + saved) - bytes_of(weights)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", f"pipeline=2 data=2 {BF16}"),
        ("qwen2", "tensor=2 context=2"),
        ("qwen3", f"pipeline=2 virtual_pipeline=2 {BF16}"),
        ("qwen3_moe", f"data=4 expert=2 model.freeze_router=true {BF16}"),
        ("nemotron_h_moe", f"tensor=2 data=2 expert_tensor=2 {BF16}"),
        ("deepseek_v3", f"data=3 {BF16}"),
        ("qwen3_next", "tensor=2 data=2 expert=2"),
        ("nemotron_h_moe", f"tensor=2 data=2 expert=2 model.lora.rank=4 {BF16}"),
        ("gpt_oss", f"tensor=2 expert=2 {BF16}"),
        ("glm_moe_dsa", f"tensor=2 {BF16}"),
        ("nemotron_3", f"tensor=2 expert_tensor=2 {BF16}"),
        *(
            pytest.param(family, f"tensor=2 data=2 {BF16} {lora}", marks=pytest.mark.slow)
            for family in MODELS
            for lora in ("", "model.lora.rank=4")
        ),
    ],
)
def test_each_rank_holds_the_bytes_that_were_planned(small_model, family, layout):
    recipe = recipe_for(small_model(family), layout)
    found = run_ranks(recipe.trainer_ranks, held, recipe)
    assert found == [{name: device["train"][name] for name in found[0]} for device in make_plan(recipe).devices]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "pipeline=2 model.train_mtp=true"),
        pytest.param("nemotron_3", "tensor=2 expert=2 model.train_mtp=true", marks=pytest.mark.slow),
        pytest.param(
            "qwen3_5", "data=2 generation.backend=vllm generation.vllm.spec_method=mtp", marks=pytest.mark.slow
        ),
    ],
)
def test_a_draft_layer_is_planned_whether_it_is_trained_or_only_sent(small_model, tmp_path, family, layout):
    recipe = recipe_for(WithMtp(small_model, family, tmp_path / "model").folder, f"{layout} {BF16}", *STEP)
    planned = [device["train"] for device in make_plan(recipe).devices]
    found = run_ranks(2, held, recipe)
    assert found == [{name: parts[name] for name in found[0]} for parts in planned]
    if recipe.parallel.pipeline == 1:  # or the measure would be of all micro-batches, and not those under way
        measured = run_ranks(2, saved_for_backward, recipe)
        assert [parts["activations"] for parts in planned] == pytest.approx(measured, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["exaone4", "qwen3_5_moe", "deepseek_v3"])
def test_each_rank_holds_the_planned_bytes_with_transformer_engines_layers(small_model, tmp_path, family):
    if family in MODELS:
        folder = small_model(family)
    else:  # an untested family, which a plan builds with those layers too
        folder = tmp_path
        config = transformers.AutoConfig.for_model(family, **COMMON, layer_types=["full_attention"] * 4)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    recipe = gpu_recipe_for(folder, "transformer_engine", "tensor=2")
    found = run_ranks(2, held, recipe, device="simulated", layer_spec="transformer_engine")
    assert found == [{name: device["train"][name] for name in found[0]} for device in make_plan(recipe).devices]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "") for family in MODELS),
        ("qwen3", "tensor=2"),
        ("qwen2", f"context=2 {BF16}"),
        ("qwen3_moe", "data=2 expert=2"),
        ("nemotron_h", "tensor=2"),
        ("llama", "model.recompute_activations=true"),
    ],
)
def test_the_estimate_of_activations_is_within_a_fifth(small_model, family, layout):
    recipe = recipe_for(small_model(family), layout, *STEP)
    measured = run_ranks(recipe.trainer_ranks, saved_for_backward, recipe)
    planned = [device["train"]["activations"] for device in make_plan(recipe).devices]
    assert planned == pytest.approx(measured, rel=0.2)


def test_a_fully_sharded_rank_holds_half_of_the_weights_at_rest(small_model):
    recipe = recipe_for(small_model("llama"), f"data=2 fully_sharded=true {BF16}")

    def at_rest():
        rank = Rank(recipe)
        rank.update(oracle.random_batch())
        optimizer = rank.worker.optimizer
        return bytes_of([*optimizer.weights(), *optimizer._masters])  # the slices, and any that are still gathered

    plan = make_plan(recipe)
    assert plan.devices[0]["train"]["weights"] == pytest.approx(plan.parameters, rel=0.001)
    assert run_ranks(2, at_rest) == pytest.approx([plan.parameters] * 2, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("changes", ["tensor=2", "model.lora.rank=4"])
def test_a_fully_sharded_rank_holds_the_weights_that_were_planned(small_model, changes):
    recipe = recipe_for(small_model("llama"), f"data=2 fully_sharded=true {BF16} {changes}")

    def at_rest():
        rank = Rank(recipe)
        rank.update(oracle.random_batch())
        return bytes_of(rank.worker.optimizer.weights())

    planned = [device["train"]["weights"] for device in make_plan(recipe).devices]
    assert planned == pytest.approx(run_ranks(recipe.trainer_ranks, at_rest), rel=0.02)  # FSDP pads


@pytest.mark.parametrize("changes", ["", "model.lora.rank=4", "model.freeze_router=true"])
def test_a_checkpoint_has_the_bytes_that_were_planned(small_model, tmp_path, changes):
    recipe = recipe_for(small_model("qwen3_moe"), f"data=2 expert=2 {BF16} {changes}")

    def save():
        from nemo_rl_mg.policy.checkpoint import Saver

        rank = Rank(recipe)
        saver = Saver(rank.worker.optimizer)
        saver.start(tmp_path)
        saver.finish(wait=True)

    run_ranks(2, save)
    stored = FileSystemReader(tmp_path).read_metadata().state_dict_metadata.values()
    tensors = [entry for entry in stored if isinstance(entry, TensorStorageMetadata)]
    assert make_plan(recipe).checkpoint_bytes == sum(
        entry.size.numel() * entry.properties.dtype.itemsize for entry in tensors
    )


def test_large_buffers_are_cut_into_buckets_as_megatron_cuts_them():
    sizes = torch.randint(1, 9_000_000, (40,), generator=torch.Generator().manual_seed(0)).tolist()

    def megatron():
        from megatron.core.distributed import DistributedDataParallelConfig
        from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

        config = DistributedDataParallelConfig(overlap_grad_reduce=True)
        config.resolve_bucket_size(num_parameters=sum(sizes), data_parallel_size=6)
        parameters = [torch.empty(size, device="meta") for size in reversed(sizes)]
        return DistributedOptimizer._compute_per_buffer_param_layout(
            parameters, config.bucket_size, 6, config
        ).bucket_indices

    (buckets,) = run_ranks(1, megatron)
    total, shares = buffers.lay_out([(size, False) for size in sizes], 6, buffers.bucket_size(6))
    assert len(buckets) > 3 and (total, sum(shares)) == (buckets[-1][1], sum(sizes))
