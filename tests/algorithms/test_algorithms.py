import json
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.algorithms import mismatch
from nemo_rl_mg.algorithms.advantages import discounted_sums, group_baselines, overlong_penalties, with_advantages
from nemo_rl_mg.algorithms.divergence import estimate_kl
from nemo_rl_mg.algorithms.loss import policy_loss
from nemo_rl_mg.algorithms.updates import loss_weights, minibatches
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels import Scores, token_logprobs


def recipe_with(*overrides, **algorithm):
    return load_recipe({"model": {"name": "a/b"}, "algorithm": algorithm}, overrides)


def batch_of(lengths, groups=None, rewards=None, **per_token):
    batch = Batch.from_sequences([[0]] * len(lengths), [[0] * length for length in lengths], groups)
    zeros = torch.zeros(sum(lengths))
    fields = {"lags": zeros, "generator_logprobs": zeros} | {k: torch.as_tensor(v) for k, v in per_token.items()}
    rewards = torch.tensor(rewards or [0.0] * len(lengths), dtype=torch.float64)
    return batch.with_token_fields(**fields).with_sequence_fields(rewards=rewards, finished=batch.response_lengths < 4)


def scores_of(logprobs):
    logprobs = torch.as_tensor(logprobs)
    return Scores(logprobs, torch.zeros_like(logprobs), logprobs)


def algorithm_of(config):
    """From the settings of a reference case."""
    return recipe_with(
        clip_low=config.get("ratio_clip_min", 0.2),
        clip_high=config.get("ratio_clip_max", 0.2),
        dual_clip=config.get("ratio_clip_c"),
        ratio="sequence" if config.get("sequence_level_importance_ratios") else "token",
        loss="cispo" if config.get("use_cispo") else "clipped",
        importance={"tis": "truncate", "icepop": "mask", None: "none"}[
            config.get("truncated_importance_sampling_type")
        ],
        importance_min=config.get("truncated_importance_sampling_ratio_min", 0),
        importance_max=config.get("truncated_importance_sampling_ratio"),
        outlier_error=None,
        kl_coef=config.get("reference_policy_kl_penalty", 0),
        kl_gradient="score_function",
        kl_input_clamp=config.get("kl_input_clamp_value"),
        kl_output_clamp=config.get("kl_output_clamp_value"),
        leave_one_out=config.get("use_leave_one_out_baseline", False),
    ).algorithm


def kl_results(logprobs, reference, algorithm):
    def by_estimator(base):
        return {name: estimate_kl(logprobs, reference, base.replace(kl_estimator=name)) for name in ("k1", "k2", "k3")}

    kl = estimate_kl(logprobs, reference, algorithm)
    return {
        "per_token_kl": kl,
        "gradient_of_sum_wrt_logprobs": torch.autograd.grad(kl.sum(), logprobs)[0],
        "clamped": by_estimator(algorithm),
        "unclamped": by_estimator(algorithm.replace(kl_input_clamp=None, kl_output_clamp=None)),
    }


def results_of(case):
    algorithm = algorithm_of(case["config"])
    inputs = {name: torch.tensor(values) for name, values in case["inputs"].items()}
    if "rewards" in inputs:
        batch = batch_of([1] * len(inputs["rewards"]), inputs["group"], inputs["rewards"].tolist())
        baseline, std = group_baselines(batch["rewards"], batch.groups, algorithm.leave_one_out)
        return {"baseline": baseline, "std": std, "advantages": with_advantages(batch, recipe_with())["advantages"]}
    if "logprobs" in inputs:
        return kl_results(inputs["logprobs"].requires_grad_(), inputs["reference_logprobs"], algorithm)
    names = {"prev_logprobs": "old_logprobs", "generation_logprobs": "generator_logprobs"}
    batch = batch_of([3], **{names.get(name, name): values for name, values in inputs.items()})
    loss, metrics = policy_loss(algorithm, scores_of(inputs["curr_logprobs"]), batch)
    return {
        "loss": (loss * loss_weights(batch, recipe_with())).sum(),
        "per_token_loss": loss,
        "per_token_kl": metrics["kl_penalty"],
        "sequence_ratio": -loss[0] / batch["advantages"][0],
        "weights": -loss / batch["advantages"],
        "is_oob_ratio": metrics["importance_outside_share"].float().mean(),
    }


def test_every_reference_value_is_reproduced(shared):
    def check(actual, expected, case):
        if isinstance(expected, dict):
            return sum(check(actual[name], value, case) for name, value in expected.items())
        assert actual.tolist() == pytest.approx(expected, rel=case["rtol"], abs=1e-9), case["name"]
        return 1

    cases = json.loads((shared / "reference/loss-values.json").read_text())["cases"]
    assert all(check(results_of(case), case["expected"], case) for case in cases)
    assert len(cases) == 11


@pytest.mark.parametrize("rewards", [[0.35] * 7 + [0.0], [0.35] * 8, [0.35], [0.35, 0.1], [1e9 + 1, 1e9, 1e9 + 3]])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_advantages_do_not_explode_from_rounding(rewards, leave_one_out):
    wanted = []
    for index, reward in enumerate(rewards):
        peers = (rewards[:index] + rewards[index + 1 :] if leave_one_out else rewards) or [reward]
        std = statistics.stdev(peers) if len(peers) > 1 else 0
        wanted.append((reward - statistics.mean(peers)) / (std + 1e-6 if std else 1))
    batch = batch_of([1] * len(rewards), [3] * len(rewards), rewards)
    advantages = with_advantages(batch, recipe_with(leave_one_out=leave_one_out))["advantages"]
    assert advantages.tolist() == pytest.approx(wanted, rel=1e-6, abs=0)


@pytest.mark.parametrize("scale", [1, 100])
def test_rewards_that_differ_only_by_rounding_count_as_equal(scale):
    rounded = (scale * torch.tensor([0.1, 0.7, 0.1, 0.7]) + scale * torch.tensor([0.6, 0, 0.6, 0])).tolist()
    rounded[1] = torch.tensor(rounded[0]).nextafter(torch.tensor(0.0)).item()
    for algorithm in ({}, {"leave_one_out": True}, {"divide_by_std": False}, {"advantage": "return"}):
        batch = batch_of([1] * 4, [3] * 4, rounded)
        assert not with_advantages(batch, recipe_with(**algorithm))["advantages"].any()
    for others in (rounded, [0.1 + 0.2 - 0.3, 0, 0, 0]):
        batch = batch_of([1] * 5, [3] * 5, [*others, -1])
        advantages = with_advantages(batch, recipe_with(leave_one_out=True))["advantages"]
        assert advantages[-1].item() == pytest.approx(-1 - others[0], rel=1e-5)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.sampled_from([0, 0.5, 1]))
def test_a_return_stays_inside_its_sequence(lengths, discount):
    batch = batch_of(lengths)
    values = torch.arange(sum(lengths)).double()
    wanted = []
    for sequence in batch.split_by_sequence(values):
        for start in range(len(sequence)):
            to_come = sequence[start:].tolist()
            wanted.append(sum(discount**lag * value for lag, value in enumerate(to_come)))
    assert discounted_sums(values, batch, discount).tolist() == pytest.approx(wanted)


def test_kl_in_the_reward_costs_each_token_what_is_still_to_come():
    batch = batch_of([2, 1], [0, 0], [1.0, 0.0], old_unfiltered=[1.0, 2, 4], reference_logprobs=[0.0, 0, 0])
    returns = torch.tensor([1 - 0.3, 1 - 0.2, -0.4])
    whitened = with_advantages(batch, recipe_with(name="reinforce_pp", kl_coef=0.1))["advantages"]
    torch.testing.assert_close(whitened, (returns - returns.mean()) / returns.std())
    by_sequence = with_advantages(batch, recipe_with(name="rloo", kl_coef=0.1))["advantages"]
    assert by_sequence.tolist() == pytest.approx([1.1, 1.1, -1.1])


def test_the_overlong_penalty_rises_over_its_buffer():
    recipe = recipe_with("generation.max_new_tokens=10", name="dapo")
    assert overlong_penalties(batch_of([1, 8, 9, 10]), recipe).tolist() == pytest.approx([0, 0, 0.5, 1])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [1 / 5, 1 / 5]),
        ({"aggregation": "sequence_mean"}, [1 / 2, 1 / 8]),
        ({"aggregation": "fixed_length"}, [1 / 1024, 1 / 1024]),
        ({"mask_truncated": True}, [1, 0]),
    ],
)
def test_each_aggregation_has_its_denominator(options, wanted):
    assert loss_weights(batch_of([1, 4]), recipe_with(**options))[:2].tolist() == pytest.approx(wanted)


def test_idle_samples_go_only_when_nothing_needs_them_and_leave_the_denominator():
    batch = batch_of([1, 1, 2, 2], [0, 0, 1, 1], advantages=[0.0, 0, 1, 1, -1, -1])
    (part,) = minibatches(batch, recipe_with())
    assert (part.groups.tolist(), part["loss_weights"].tolist()) == ([1, 1], pytest.approx([1 / 6] * 4))
    for override in ("algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1", "train.skip_idle_work=false"):
        assert len(minibatches(batch, recipe_with(override))[0]) == 4
    assert [len(part) for part in minibatches(batch, recipe_with("train.updates_per_step=2"))] == [2, 2]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [0.5, 2, 1.5]),
        ({"importance": "mask"}, [0.5, 0, 1.5]),
        ({"importance_level": "sequence", "importance_max": None}, [4, 4, 1.5]),
        ({"importance_level": "sequence", "importance": "mask"}, [0, 0, 1.5]),
        ({"importance_level": "geometric", "importance_max": 1.8}, [1.8, 1.8, 1.5]),
        ({"old_policy": "generator"}, [1, 1, 1]),
    ],
)
def test_importance_weights_by_token_and_by_sequence(options, wanted):
    weights, _ = mismatch.importance_weights(
        torch.tensor([0.5, 8, 1.5]).log(), batch_of([2, 1]), recipe_with(**options).algorithm
    )
    assert weights.tolist() == pytest.approx(wanted)


def test_the_generator_can_be_the_old_policy():
    batch = batch_of([1], advantages=[1.0], generator_logprobs=[-0.5])
    loss, _ = policy_loss(recipe_with(old_policy="generator").algorithm, scores_of([-0.1]), batch)
    assert loss.item() == pytest.approx(-1.2)


@pytest.mark.parametrize(("corrupted", "lag", "share"), [(2, 0, 0.2), (7, 0, 0.7), (7, 1, 0)])
def test_wildly_wrong_sequences_are_masked_and_counted_unless_they_are_stale(corrupted, lag, share):
    logprobs = -torch.rand(30, generator=torch.Generator().manual_seed(0)).requires_grad_()
    sampled = logprobs.detach().clone()
    sampled[: 3 * corrupted] -= 200
    batch = batch_of([3] * 10, advantages=torch.ones(30), generator_logprobs=sampled, lags=torch.full((30,), lag))
    loss, metrics = policy_loss(recipe_with().algorithm, scores_of(logprobs), batch)
    means = mismatch.summarise({name: values.double().mean().item() for name, values in metrics.items()})
    assert means["outlier_share"] == share
    assert (torch.autograd.grad(loss.sum(), logprobs)[0] == 0).sum() == round(30 * share)
    assert torch.tensor(list(means.values())).isfinite().all()
    correlation = torch.stack([logprobs, sampled]).exp().corrcoef()[0, 1].item()
    assert means["probability_correlation"] == pytest.approx(correlation, abs=1e-5)


def test_a_users_advantage_and_loss_plug_in(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def centred(batch): return batch['rewards'] - 0.5\n"
        "def misshapen(batch): return batch['rewards'][:1]\n"
        "def reinforce(scores, batch): return -batch['advantages'] * scores.logprobs\n"
    )
    recipe = recipe_with(advantage=f"{tmp_path}/mine.py:centred", loss=f"{tmp_path}/mine.py:reinforce")
    batch = with_advantages(batch_of([2, 1], rewards=[1.0, 0.0], generator_logprobs=[-2.0, -4, -6]), recipe)
    assert policy_loss(recipe.algorithm, scores_of([-2.0, -4, -6]), batch)[0].tolist() == [1, 2, -3]
    with pytest.raises(InputError, match="each of the 2 sequences"):
        with_advantages(batch, recipe_with(advantage=f"{tmp_path}/mine.py:misshapen"))


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "cispo"])
def test_from_hidden_states_to_the_gradient_nothing_reads_the_device(name):
    """Tensors on the meta device have no values, so anything that would make a GPU wait raises."""
    batch = batch_of([2, 3], advantages=torch.ones(5), reference_logprobs=torch.ones(5)).to(torch.device("meta"))
    hidden, weight = (torch.empty(rows, 4, device="meta", requires_grad=True) for rows in (5, 100))
    scores = token_logprobs(hidden, weight, batch.tokens[:5], temperature=0.7, unfiltered=True, entropy=True)
    policy_loss(recipe_with(name=name, kl_coef=0.1).algorithm, scores, batch)[0].sum().backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize(
    ("algorithm", "advantages", "weights"),
    [
        # The rewards 3 and 1 have a deviation of √2, however many branches earned the 3.
        ({"aggregation": "sequence_mean"}, [2**-0.5] * 3 + [-(2**-0.5)], [1 / 6] * 3 + [1 / 2]),
        # The returns are ¾, 1½, 3 and 1, which run on across the branches, before they are whitened.
        ({"advantage": "return", "discount": 0.5}, [-0.8062, -0.0620, 1.4264, -0.5582], [1 / 4] * 4),
    ],
)
def test_an_episode_counts_once_however_many_branches_it_has(algorithm, advantages, weights):
    recipe = recipe_with("train.skip_idle_work=false", **algorithm)
    batch = batch_of([2, 1, 1], [7, 7, 7], [3.0, 3.0, 1.0]).with_sequence_fields(episodes=torch.tensor([0, 0, 1]))
    (minibatch,) = minibatches(with_advantages(batch, recipe), recipe)
    assert minibatch.lengths.tolist() == [3, 2, 2]
    assert minibatch["advantages"].tolist() == pytest.approx(advantages, abs=1e-4)
    assert minibatch["loss_weights"].tolist() == pytest.approx(weights)
