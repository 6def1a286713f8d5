"""Both engines sample what the trainer scores, before and after new weights."""

import itertools
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import cloudpickle
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import Sampling
from nemo_rl_mg.data.tokenizer import load_tokenizer
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.models import hub
from nemo_rl_mg.resharding.exchange import unpack
from nemo_rl_mg.rollout.sampler import request_seed
from nemo_rl_mg.weight_sync.receiver import load_buckets
from tests.support import engines, oracle
from tests.support.engines import decode, generate, joined, scored, sync, worker_for
from tests.support.models import MODELS
from tests.support.mtp import WithMtp
from tests.support.workers import on_ranks, recipe_for

PROMPTS = [[7, 8, 9]] * 3 + [list(range(10, 40))] * 2 + [[11]]
BACKENDS = ["transformers", "vllm"]
BOTH = [(backend, family) for backend in BACKENDS for family in ("qwen3_moe", "nemotron_h")]
ALL = [("transformers", family) for family in MODELS] + [
    ("vllm", family) for family in ("llama", "qwen3_moe", "nemotron_h")
]


@pytest.fixture(scope="module")
def apart(small_model):
    def call(function):
        return process.submit(engines.call, cloudpickle.dumps(function)).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        recipe = recipe_on("vllm", small_model("qwen3_moe"))  # first, since only an MoE makes all of vLLM's groups
        call(lambda: bool(worker_for(recipe)))
        yield call


def recipe_on(backend, folder, *overrides):
    sizes = ["generation.top_k=20", "generation.max_new_tokens=16", "data.max_prompt_tokens=300"]
    small = ["generation.vllm.max_num_seqs=16"] * (backend == "vllm")
    return recipe_for(folder, "", f"generation.backend={backend}", *sizes, *small, *overrides)


def changed(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = {name: tensor.clone() for name, tensor in oracle.read_weights(source).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("backend", "family"), ALL)
def test_every_ratio_is_one_under_each_way_to_sample(apart, small_model, backend, family):
    recipe = recipe_on(backend, folder := small_model(family))
    settings = [
        {"temperature": 0.6},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 20},
    ]
    results = apart(lambda: [generate(worker_for(recipe), PROMPTS, **sampling) for sampling in settings])
    for sampling, completions in zip(settings, results, strict=True):
        np.testing.assert_allclose(joined(completions), scored(folder, PROMPTS, completions, **sampling), atol=1e-4)
        assert [one.finished for one in completions] == [one.ids[-1] in (2, 5) for one in completions]
        assert all(one.finished or len(one.ids) == 12 for one in completions)
    kept = torch.from_numpy(joined(results[2], "kept_ids"))
    assert (kept == torch.from_numpy(joined(results[2], "ids"))[:, None]).any(1).all()


@pytest.mark.parametrize(("backend", "family"), BOTH)
def test_weights_arrive_whole_whatever_the_engine_held_before(apart, small_model, backend, family):
    recipe, other = recipe_on(backend, small_model(family)), small_model(family, seed=1)

    def send_in_turn():
        worker, results = worker_for(recipe), []
        first, second = oracle.read_weights(recipe.model.name), oracle.read_weights(other)
        poison = {name: torch.full_like(tensor, torch.nan) for name, tensor in first.items()}
        for sequence in ([], [second], [first], [first], [poison, first]):
            for weights in sequence:
                sync(worker, weights)
            results.append(generate(worker, PROMPTS))
        return results

    first, second, *again = apart(send_in_turn)
    np.testing.assert_allclose(joined(second), scored(other, PROMPTS, second), atol=1e-4)
    for completions in again:
        np.testing.assert_array_equal(joined(completions), joined(first))


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_do_not_fill_the_engine_exactly_once_are_named_before_any_is_sent(apart, small_model, backend):
    recipe, name = recipe_on(backend, small_model("qwen3_moe")), "model.layers.2.mlp.experts.1.up_proj.weight"

    def send_wrong():
        worker, weights = worker_for(recipe), oracle.read_weights(recipe.model.name)
        before = generate(worker, PROMPTS)

        def without(missing):
            return {key: value for key, value in weights.items() if key != missing}

        fused = {"model.layers.2.mlp.experts.gate_up_proj": torch.ones(4, 64, 64)}
        cases = [
            (without(name), r"layers\.2\.mlp\.experts\.\S+ would not be loaded at \[1, 32, 0\]"),
            (without("model.norm.weight"), r"model\.norm\.weight would not be loaded"),
            (weights | {name: torch.ones(1)}, name),
            (weights | {"model.embed_tokens.weight": torch.ones(102, 64)}, "model.embed_tokens.weight"),
            (weights | {"model.layers.0.mlp.gate.bias": torch.ones(4)}, "no place for model.layers.0.mlp.gate.bias"),
            (weights | fused, r"layers\.2\.mlp\.experts\..* would be written twice"),
        ]
        for wrong, message in cases:
            with pytest.raises(RunError, match=message):
                sync(worker, wrong)
        np.testing.assert_array_equal(joined(generate(worker, PROMPTS)), joined(before))

    apart(send_wrong)


@pytest.mark.parametrize(("backend", "family"), BOTH)
def test_after_half_a_sync_an_engine_will_not_generate_and_the_next_one_mends_it(apart, small_model, backend, family):
    recipe, other = recipe_on(backend, small_model(family)), small_model(family, seed=1)

    def break_off():
        worker, first = worker_for(recipe), oracle.read_weights(recipe.model.name)
        for buckets in range(1, 8):  # so that some end within a layer
            schedule, arrivals = engines.buckets_for(worker.engine.weights, recipe, first)
            second_schedule, second = engines.buckets_for(worker.engine.weights, recipe, oracle.read_weights(other))
            worker.begin_load()
            for index, data in itertools.islice(arrivals, buckets):
                worker.engine.weights.load(unpack(schedule.buckets[index], data))
            with pytest.raises(RunError, match="before all of its weights had arrived"):
                worker.step()
            load_buckets(worker, second_schedule, second, version=1, verify=False)
            yield generate(worker, PROMPTS[:1])

    for completions in apart(lambda: list(break_off())):
        np.testing.assert_allclose(joined(completions), scored(other, PROMPTS[:1], completions), atol=1e-4)


@pytest.mark.parametrize(("backend", "family"), BOTH)
def test_nothing_cached_outlives_its_weights_even_in_flight(apart, small_model, backend, family):
    recipe, other = recipe_on(backend, small_model(family)), small_model(family, seed=1)
    prompts = [[10 + index % 80 for index in range(280)]] * 4  # more than a block of vLLM's cache

    def sync_midway():
        worker = worker_for(recipe)
        early = decode(worker, engines.requests_for(prompts), steps=4)
        sync(worker, oracle.read_weights(other), version=1)
        return early + decode(worker, []), generate(worker, prompts)

    during, after = apart(sync_midway)
    versions = joined(during, "versions")
    assert set(versions) == {0, 1}
    wanted = np.where(versions, scored(other, prompts, during), scored(recipe.model.name, prompts, during))
    np.testing.assert_allclose(joined(during), wanted, atol=1e-4)
    np.testing.assert_allclose(joined(after), scored(other, prompts, after), atol=1e-4)


@pytest.mark.parametrize(("backend", "family"), BOTH)
def test_cancelled_requests_give_nothing_and_leave_the_others_right(apart, small_model, backend, family):
    recipe = recipe_on(backend, folder := small_model(family))

    def cancel_some():
        worker, requests = worker_for(recipe), engines.requests_for(PROMPTS)
        worker.engine.add(requests)
        worker.engine.cancel([requests[0].id, -1])  # before it starts, and one that there never was
        early = decode(worker, [], steps=1)
        running = [request.id for request in requests[1:] if request.id not in [one.id for one in early]]
        worker.engine.cancel(running[::2])
        places = {request.id: place for place, request in enumerate(requests)}
        late = decode(worker, [])
        assert [one.id for one in late] == running[1::2]
        return [PROMPTS[places[one.id]] for one in late], late

    prompts, completions = apart(cancel_some)
    np.testing.assert_allclose(joined(completions), scored(folder, prompts, completions), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_end_token_at_the_limit_is_no_truncation_and_a_row_without_text_can_be_sampled(
    apart, small_model, tmp_path, backend
):
    folder = small_model("llama")
    recipe, weights = recipe_on(backend, folder), oracle.read_weights(folder)

    def boosted(row):
        worker, table = worker_for(recipe), weights["model.embed_tokens.weight"].clone()
        hidden = oracle.load(folder).base_model(torch.tensor([PROMPTS[0]]))[0][0, -1].detach()
        table[row] = hidden
        sync(worker, weights | {"model.embed_tokens.weight": table})
        (completion,) = generate(worker, PROMPTS[:1], length=1)
        return completion.ids.tolist(), completion.finished

    # The tokenizer has 99 ids.
    assert apart(lambda: [*map(boosted, (2, 5, 100))]) == [([2], True), ([5], True), ([100], False)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("float32_head", [False, True])
def test_ties_in_bfloat16_are_replayed_and_one_option_gives_both_sides_a_float32_head(
    apart, small_model, tmp_path, backend, float32_head
):
    def nearly_equal_rows(weights):
        head = weights["lm_head.weight"]
        head.copy_(4 * head[0] + head / 16)

    folder = changed(small_model("qwen3", dtype=torch.bfloat16), tmp_path, nearly_equal_rows)
    recipe = recipe_on(
        backend, folder, "model.dtype=bfloat16", f"model.float32_head={float32_head}", "generation.top_k=1"
    )
    completions = apart(lambda: generate(worker_for(recipe), PROMPTS, top_k=1))
    kept, sampled = torch.from_numpy(joined(completions, "kept_ids")), torch.from_numpy(joined(completions))
    batch = Batch.from_sequences(PROMPTS, [one.ids for one in completions])
    every_id = Batch.from_sequences([PROMPTS[0]] * 101, torch.arange(101)[:, None], [0] * 101)
    replayed, by_id = on_ranks(
        recipe.replace(generation=recipe.generation.replace(top_k=None)),
        lambda rank: (rank.logprobs(batch.with_token_fields(kept_ids=kept)), rank.logprobs(every_id)),
    )
    sizes = (kept >= 0).sum(1)
    assert (sizes.max() == 1) == (len(by_id.unique()) == 101) == float32_head
    torch.testing.assert_close(sampled[sizes > 0], -sizes[sizes > 0].log())
    torch.testing.assert_close(replayed[sizes > 0], sampled[sizes > 0], rtol=0, atol=0.1)


def test_vllm_has_the_batch_limits_of_its_offline_class_unless_the_recipe_has_its_own(apart, small_model):
    limited = recipe_on("vllm", small_model("llama"), "generation.vllm.max_num_batched_tokens=512")
    plain = limited.replace(generation=limited.generation.replace(vllm={}))

    def limits():
        configs = worker_for(plain).engine._engine.vllm_config, engines.vllm_config(limited)
        return [(one.scheduler_config.max_num_seqs, one.scheduler_config.max_num_batched_tokens) for one in configs]

    assert apart(limits) == [(256, 4096), (16, 512)]


def test_an_option_that_vllm_refuses_is_named(apart, small_model):
    recipe = recipe_on("vllm", small_model("llama"), "generation.vllm.max_num_seqs=0")
    with pytest.raises(InputError, match=r"(?s)vLLM refuses .*max_num_seqs"):
        apart(lambda: worker_for(recipe))


@pytest.mark.parametrize(
    ("family", "options", "sequences"),
    [("llama", {}, None), ("nemotron_h", {}, 128), ("nemotron_h", {"max_num_seqs": 512}, 512)],
)
def test_on_a_gpu_only_hybrids_have_a_lower_limit_on_sequences(apart, small_model, family, options, sequences):
    recipe = recipe_on("vllm", small_model(family), "generation.replay_kept_set=false")
    recipe = recipe.replace(
        cluster=recipe.cluster.replace(device="cuda"), generation=recipe.generation.replace(vllm=options)
    )

    def arguments():
        from nemo_rl_mg.inference.vllm_engine import engine_arguments

        return engine_arguments(recipe, recipe.model.name)

    assert apart(arguments).get("max_num_seqs") == sequences


@pytest.mark.parametrize(
    ("family", "overrides", "is_used"),
    [
        ("llama", "", True),
        ("qwen3_moe", "generation.replay_routes=true", True),
        ("nemotron_h", "", True),
        ("llama", "validation.temperature=0.6 validation.top_k=5", True),
        ("llama", "validation.temperature=0.6", False),
        ("llama", "generation.replay_kept_set=false", False),
        ("llama", "generation.vllm.return_sampling_mask=false", False),
        ("llama", "generation.vllm.spec_method=ngram generation.vllm.spec_tokens=2", False),
    ],
)
def test_the_sampling_mask_is_asked_for_only_where_vllm_can_give_it(apart, small_model, family, overrides, is_used):
    recipe = recipe_on("vllm", small_model(family), *overrides.split())

    def decisions():
        configs = [engines.vllm_config(recipe, has_triton) for has_triton in (True, False)]
        return [config.model_config.return_sampling_mask for config in configs]

    assert apart(decisions) == [is_used, False]


def test_the_older_model_runner_of_data_parallel_engines_is_asked_for_no_sampling_mask(apart, small_model):
    recipe = recipe_on("vllm", small_model("qwen3_moe"), "cluster.devices_per_node=2", "generation.data_parallel=2")

    def decision():
        from vllm import envs

        envs.disable_envs_cache()  # the engines of earlier tests have frozen vLLM's view of the environment
        with patch.dict("os.environ"):
            engines.engine_class(recipe)
            return engines.vllm_config(recipe, has_triton=True).model_config.return_sampling_mask

    assert apart(decision) is False


@pytest.mark.parametrize("tied", [0, 51, 52])
def test_sampling_masks_give_the_kept_sets_that_logprobs_do(apart, small_model, tied):
    """A top-20 has 52 columns, so a set of 51 is the largest that fits."""
    recipe = recipe_on("vllm", small_model("qwen3_moe"))

    def both_ways():
        worker, weights = worker_for(recipe), oracle.read_weights(recipe.model.name)
        if tied:  # the first rows tie, and so do the rest of the 101: one of the two blocks is kept whole
            head = torch.zeros_like(weights["lm_head.weight"])
            head[:tied, 0] = 1
            sync(worker, weights | {"lm_head.weight": head})
        by_logprobs = generate(worker, PROMPTS, top_k=20)
        with engines.sampling_masks(worker):
            return by_logprobs, generate(worker, PROMPTS, top_k=20)

    by_logprobs, by_masks = apart(both_ways)
    np.testing.assert_array_equal(joined(by_masks, "ids"), joined(by_logprobs, "ids"))
    np.testing.assert_allclose(joined(by_masks), joined(by_logprobs), atol=1e-4)
    kept = joined(by_masks, "kept_ids")
    np.testing.assert_array_equal(np.sort(kept), np.sort(joined(by_logprobs, "kept_ids")), strict=True)
    assert set((kept >= 0).sum(1)) == {0: {20}, 51: {51, 50}, 52: {0, 49}}[tied]


def test_greedy_validation_takes_the_same_tokens_from_an_engine_that_returns_sampling_masks(apart, small_model):
    recipe, greedy = recipe_on("vllm", small_model("qwen3_moe")), Sampling.model_construct(temperature=0.0)

    def validate(worker):
        requests = [replace(one, sampling=greedy, is_trained=False) for one in engines.requests_for(PROMPTS)]
        return decode(worker, requests)

    def both_ways():
        worker = worker_for(recipe)
        plain = validate(worker)
        with engines.sampling_masks(worker):
            return plain, validate(worker)

    plain, with_masks = apart(both_ways)
    np.testing.assert_array_equal(joined(with_masks, "ids"), joined(plain, "ids"))
    assert all(one.kept_ids is None for one in with_masks)


def test_experts_that_vllm_reloads_itself_arrive_whole_beside_those_loaded_in_place(apart, small_model):
    """As when FP8 leaves some layers out. vLLM keeps such a layer's tensors while their buckets are filled again."""
    recipe, weights = recipe_on("vllm", small_model("qwen3_moe")), oracle.read_weights(small_model("qwen3_moe"))

    def reloaded():
        worker = worker_for(recipe)
        experts = worker.engine.model.model.layers[1].mlp.experts.routed_experts
        other_backend = type(experts.quant_method.unquantized_backend).BATCHED_TRITON
        with patch.dict(vars(experts)), patch.object(experts.quant_method, "unquantized_backend", other_backend):
            del experts._load_model_weight_or_group_weight_scale  # which would pack them for the CPU's kernel
            sync(worker, weights)
        return experts.w2_weight.detach().numpy()

    received = apart(reloaded)
    sent = [weights[f"model.layers.1.mlp.experts.{index}.down_proj.weight"] for index in range(len(received))]
    np.testing.assert_array_equal(received[..., : sent[0].shape[1]], torch.stack(sent))


def test_the_routes_that_vllm_reports_are_those_of_each_token_and_layer(apart, small_model):
    recipe, model = recipe_on("vllm", small_model("qwen3_moe")), oracle.load(small_model("qwen3_moe"))
    for prompt, one in zip(PROMPTS, apart(lambda: generate(worker_for(recipe), PROMPTS)), strict=True):
        logits = model(torch.tensor([[*prompt, *one.ids[:-1]]]), output_router_logits=True).router_logits
        np.testing.assert_array_equal(np.sort(one.routes), torch.stack(logits, 1).topk(2).indices.sort().values)


def test_a_float32_router_bias_keeps_its_bits_in_a_bfloat16_model(apart, small_model, tmp_path):
    name, bias = "backbone.layers.1.mixer.gate.e_score_correction_bias", torch.tensor([1.0001, 1.0002, 1.0003, 1.0004])
    folder = changed(
        small_model("nemotron_h_moe", dtype=torch.bfloat16), tmp_path, lambda weights: weights.update({name: bias})
    )
    recipe = recipe_on("transformers", folder, "model.dtype=bfloat16")
    weights = on_ranks(recipe, lambda rank: rank.update(oracle.random_batch()) and rank.weights())

    def received():
        worker = worker_for(recipe)
        sync(worker, weights | {name: weights[name].flip(0)})
        return worker.engine.weights._place_of(name).tolist()

    assert apart(received) == bias.flip(0).tolist()


@pytest.mark.parametrize(
    "family", ["nemotron_h_moe", "nemotron_3", "qwen3_next", "minimax_m2", "deepseek_v32", "glm_moe_dsa"]
)
def test_vllm_has_a_place_for_every_exported_tensor_of_the_families_that_it_cannot_run_here(apart, small_model, family):
    recipe = recipe_on("vllm", small_model(family, **engines.LOADABLE.get(family, {})))
    weights = on_ranks(recipe, lambda rank: rank.weights())
    assert apart(lambda: engines.left_unloaded(recipe, weights)) == []


@pytest.mark.parametrize("family", ["glm4_moe", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_a_sync_fills_vllms_drafter_and_an_engine_without_one_takes_no_draft_layer(
    apart, small_model, tmp_path, family
):
    model = WithMtp(small_model, family, tmp_path / "model", **engines.LOADABLE.get(family, {}))
    weights = oracle.plain_weights(model.policy) | model.tensors
    drafting = recipe_on(
        "vllm", model.folder, "generation.vllm.speculative_config={method: mtp, num_speculative_tokens: 1}"
    )

    def sync_both():
        worker = engines.new_worker(drafting, set())
        sync(worker, {name: torch.full_like(tensor, torch.nan) for name, tensor in weights.items()})
        sync(worker, weights)
        drafter = {name: one.detach().clone() for name, one in worker.engine.weights._drafter.named_parameters()}
        plain = engines.new_worker(recipe_on("transformers", model.folder), set())
        schedule, _ = engines.buckets_for(plain.engine.weights, plain.recipe, weights)
        return drafter, str(schedule)

    drafter, plain_schedule = apart(sync_both)
    assert not any(one.isnan().any() for one in drafter.values())
    assert drafter["model.layers.4.eh_proj.weight"].equal(model.parts["projection"])
    assert drafter["model.layers.4.mtp_block.self_attn.o_proj.weight"].equal(
        weights["model.layers.4.self_attn.o_proj.weight"]
    )
    assert "layers.3." in plain_schedule and "layers.4." not in plain_schedule


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(apart, small_model, backend):
    recipe = recipe_on(backend, small_model("qwen3_moe"))

    def job():
        worker = worker_for(recipe)
        tokenizer = load_tokenizer(hub.fetch(recipe.model.name))
        requests = engines.requests_for(PROMPTS, length=12, top_k=20)
        wholes = engines.decode(worker, requests)
        texts = [tokenizer.decode(whole.ids[2:4].tolist()) for whole in wholes]
        stopped = [replace(request, stop=("never", text)) for request, text in zip(requests, texts, strict=True)]
        results = zip(wholes, engines.decode(worker, stopped), texts, strict=True)
        return [(whole, cut) for whole, cut, text in results if len(text) == 2]

    pairs = apart(job)
    assert len(pairs) >= 3
    for whole, stopped in pairs:
        assert (stopped.ids.tolist(), stopped.finished) == (whole.ids[:4].tolist(), True)
        assert stopped.logprobs == pytest.approx(whole.logprobs[:4], abs=1e-5)
        assert len(stopped.kept_ids) == 4
        if backend == "vllm":
            assert np.array_equal(stopped.routes, whole.routes[: len(whole.routes) - len(whole.ids) + 4])


def test_only_the_same_seed_gives_the_same_request():
    names = [
        (seed, step, position, sample, turn)
        for seed in (0, 1)
        for step in (None, 0, 1)
        for position in (0, 1)
        for sample in (0, 1)
        for turn in (0, 1)
    ]
    seeds = sorted(request_seed(*name) for name in names)
    assert np.diff(seeds).min() > 2**32
    assert seeds == sorted(request_seed(*name) for name in names)
