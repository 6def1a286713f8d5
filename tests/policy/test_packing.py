import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.packing import long_tailed, quality
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.policy.packing import plan_microbatches
from nemo_rl_mg.policy.prefixes import shared_prompts


@given(
    sequences=st.lists(st.tuples(st.integers(4, 90), st.integers(0, 5)), max_size=40),
    ranks=st.integers(1, 5),
    packed=st.booleans(),
    multiple=st.integers(1, 3),
    saving=st.integers(0, 3),
)
def test_each_sequence_is_placed_once_within_the_budget_in_equal_counts(sequences, ranks, packed, multiple, saving):
    lengths, groups = [length for length, _ in sequences], [group for _, group in sequences]
    options = {"ranks": ranks, "budget": 64, "hidden_size": 8, "packed": packed, "multiple": multiple}
    plans = plan_microbatches(lengths, groups, [saving * packed] * len(lengths), **options)
    bins = [bin_ for plan in plans for bin_ in plan]
    assert sorted(index for bin_ in bins for index in bin_) == list(range(len(lengths)))
    assert [len(plan) for plan in plans] == [len(plans[0])] * ranks
    assert len(plans[0]) % multiple == 0 < len(plans[0])
    for bin_ in (bin_ for bin_ in bins if len(bin_) > 1):
        sizes, followers = [lengths[index] for index in bin_], len(bin_) - len({groups[index] for index in bin_})
        assert (sum(sizes) - saving * followers if packed else max(sizes) * len(sizes)) <= 64


def test_groups_stay_together_where_they_fit():
    groups = [index % 4 for index in range(16)]
    plans = plan_microbatches([10] * 16, groups, [0] * 16, ranks=2, budget=40, hidden_size=64, packed=True)
    assert [len({groups[index] for index in bin_}) for plan in plans for bin_ in plan] == [1] * 4


def test_packs_of_long_tailed_lengths_are_full_and_ranks_are_even():
    fullness, busiest = quality(*long_tailed(2048), ranks=8)
    assert fullness >= 0.9
    assert busiest <= 1.05


def test_only_equal_prompts_of_one_group_are_shared():
    prompts = [[1, 2, 3], [1, 2, 3], [1, 9, 3], [1, 2], [1, 2, 3], [1, 2, 3]]
    leaders, lengths = shared_prompts(Batch.from_sequences(prompts, [[4]] * 5 + [[]], torch.tensor([7, 7, 7, 7, 2, 7])))
    assert (leaders.tolist(), lengths.tolist()) == ([0, 0, 0, 0, 4, 0], [3, 3, 0, 0, 3, 0])
