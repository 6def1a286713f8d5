from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.packing import long_tailed, quality
from nemo_rl_mg.batch import Batch, Stretch, Stretches
from nemo_rl_mg.policy.packing import plan_microbatches
from nemo_rl_mg.policy.prefixes import find_prefixes


def distinct(rows):
    return len({tuple(row[:length]) for row in rows for length in range(1, len(row))})


def plan_rows(rows, groups, shares=True, **options):
    batch = Batch.from_sequences([row[:1] for row in rows], [row[1:] for row in rows], groups) if rows else None
    prefixes = find_prefixes(batch) if shares and rows else None
    return plan_microbatches([len(row) - 1 for row in rows], groups, prefixes, hidden_size=8, **options)


@given(
    sequences=st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(0, 5)), max_size=40),
    ranks=st.integers(1, 5),
    packed=st.booleans(),
    shares=st.booleans(),
    multiple=st.integers(1, 3),
)
def test_each_sequence_is_placed_once_within_the_budget_in_equal_counts(sequences, ranks, packed, shares, multiple):
    rows = [[token for token in tokens for _ in range(10)] for tokens, _ in sequences]
    groups = [group for _, group in sequences]
    plans = plan_rows(rows, groups, shares and packed, ranks=ranks, budget=64, packed=packed, multiple=multiple)
    bins = [bin_ for plan in plans for bin_ in plan]
    assert sorted(index for bin_ in bins for index in bin_) == list(range(len(rows)))
    assert [len(plan) for plan in plans] == [len(plans[0])] * ranks
    assert len(plans[0]) % multiple == 0 < len(plans[0])
    for bin_ in (bin_ for bin_ in bins if len(bin_) > 1):
        sizes = [len(rows[index]) - 1 for index in bin_]
        if packed:
            assert (distinct([rows[index] for index in bin_]) if shares else sum(sizes)) <= 64
        else:
            assert max(sizes) * len(sizes) <= 64


def test_groups_stay_together_where_they_fit():
    groups = [index % 4 for index in range(16)]
    plans = plan_microbatches([10] * 16, groups, None, ranks=2, budget=40, hidden_size=64, packed=True)
    assert [len({groups[index] for index in bin_}) for plan in plans for bin_ in plan] == [1] * 4


def test_a_tree_stays_together_whatever_its_groups_and_ranks_are_even_by_what_they_compute():
    trees = [[[0, 0] + [tree] * 40 + [leaf] * 3 for leaf in range(8)] for tree in range(4)]  # of 59 distinct inputs
    rows = [row for tree in trees for row in tree] + [[0, 0] + [9 + row] * 56 for row in range(4)]
    plans = plan_rows(rows, list(range(len(rows))), ranks=4, budget=80, packed=True)
    assert sorted(len(bin_) for plan in plans for bin_ in plan) == [1] * 4 + [8] * 4
    computed = [sum(distinct([rows[index] for index in bin_]) for bin_ in plan) for plan in plans]
    assert max(computed) - min(computed) <= 2


def test_packs_of_long_tailed_lengths_are_full_and_ranks_are_even():
    fullness, busiest = quality(*long_tailed(2048), ranks=8)
    assert fullness >= 0.9
    assert busiest <= 1.05


def test_tokens_are_shared_only_as_far_as_their_routes_are_the_same():
    batch = Batch.from_sequences([[1, 2, 3, 4, 5]] * 3, [[6], [7], [8]])
    routes = np.zeros((3, 6, 2, 1), np.int16)
    routes[2, 3, 1] = 1
    assert find_prefixes(replace(batch, routes=torch.from_numpy(routes).flatten(0, 1))).shared == [0, 5, 3]

    first, second, third = (Elsewhere(one) for one in routes)
    stretches = [[Stretch(first, 0, 6)], [Stretch(first, 0, 4), Stretch(second, 4, 6)], [Stretch(third, 0, 6)]]
    stored = replace(batch, routes=Stretches.of(stretches))
    assert find_prefixes(stored, reads_routes=False).shared == [0, 4, 0]
    assert not any(array.was_read for array in (first, second, third))
    assert find_prefixes(stored).shared == [0, 5, 3]


class Elsewhere:
    def __init__(self, values):
        self.values, self.shape, self.dtype, self.was_read = values, values.shape, values.dtype, False

    def __array__(self, dtype=None, copy=None):
        self.was_read = True
        return self.values


def test_a_tree_that_is_too_large_is_cut_between_its_episodes():
    system = [0] * 20
    rows = [system + [episode] * 30 * turn + [9, turn] for episode in (1, 2) for turn in range(1, 9)]
    (microbatches,) = plan_rows(rows, [0] * len(rows), ranks=1, budget=550, packed=True)
    assert sum(distinct([rows[index] for index in one]) for one in microbatches) == distinct(rows) + len(system)
