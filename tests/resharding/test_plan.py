"""Plans for random layouts, carried out by threads over gloo. The oracle is the whole tensors."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.inference.partial_tensor import as_tensor
from nemo_rl_mg.resharding import plan as planning
from nemo_rl_mg.resharding.exchange import Exchange, unpack
from nemo_rl_mg.resharding.plan import Chain, make_plan
from nemo_rl_mg.resharding.slices import Box, Holdings, Received, Slice, TensorInfo, box_around, boxes_of_range
from nemo_rl_mg.resharding.wire import Wire
from nemo_rl_mg.weight_sync.checksums import add_checksum

MATRIX = TensorInfo((64, 64), torch.float32)
WHOLE = Box.whole(MATRIX.shape)


def random_cuts(chance, box):
    """Rectangles that tile it."""

    def bounds(start, stop):
        inner = chance.sample(range(start + 1, stop), min(chance.randrange(3), stop - start - 1))
        return list(itertools.pairwise([start, *sorted(inner), stop]))

    return [Box(*rows, *columns) for rows in bounds(box.top, box.bottom) for columns in bounds(box.left, box.right)]


def random_case(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    holders, width, replicas = chance.randint(1, 4), chance.randint(1, 2), chance.randint(1, 3)
    first = chance.choice([0, holders])  # colocated, or dedicated
    holders = holders if first else width * replicas
    weights = {
        f"w{number}": torch.randn(chance.randint(1, 20), chance.randint(1, 9), generator=generator).to(
            chance.choice([torch.bfloat16, torch.float32])
        )
        for number in range(12)
    }
    tensors = {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
    holdings = [Holdings(tensors, []) for _ in range(holders)]
    chains = [Chain(list(range(first + rank, first + width * replicas, width)), []) for rank in range(width)]
    for name, tensor in weights.items():
        for box in random_cuts(chance, Box.whole(tensor.shape)):
            for held in chance.sample(holdings, chance.randint(1, holders)):
                held.slices.append(Slice(name, box))
        for chain in chains:
            boxes = random_cuts(chance, Box.whole(tensor.shape))
            chain.needs.append([Slice(name, box) for box in chance.sample(boxes, chance.randint(1, len(boxes)))])
    return weights, holdings, chains


@pytest.mark.parametrize("seed", range(25))
def test_each_rank_gets_just_what_it_needs_from_ranks_that_hold_it(seed, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(planning, "LARGE_PIECE_BYTES", 64)
    weights, holdings, chains = random_case(seed)
    plan, store = make_plan(holdings, chains, bucket_bytes=300), dist.HashStore()

    def run(schedule):
        def read(name, box):
            assert any(held.name == name and held.box.contains(box) for held in holdings[schedule.rank].slices)
            return box.of(weights[name])

        wire, got = Wire(store, schedule.rank, len(plan.schedules), torch.device("cpu")), {}
        for index, data in Exchange(schedule, wire).run(read):
            for name, _, matrices in unpack(schedule.buckets[index], data):
                got |= {Slice(name, box): matrix.clone() for box, matrix in matrices.items()}
        return got, wire

    with ThreadPoolExecutor(len(plan.schedules)) as threads:
        got, wires = zip(*threads.map(run, plan.schedules, timeout=60), strict=True)
    for chain in chains:
        wanted = {needed: needed.box.of(weights[needed.name]) for need in chain.needs for needed in need}
        for rank in chain.ranks:
            torch.testing.assert_close(got[rank], wanted, rtol=0, atol=0)
    planned = Counter()
    for _, sender, _, size in plan.transfers():
        planned[sender] += size
    assert [wire.sent_bytes for wire in wires] == [planned[rank] for rank in range(len(wires))]


def holding(*names):
    return Holdings(dict.fromkeys(names, MATRIX), [Slice(name, WHOLE) for name in names])


def needing(*names):
    return [[Slice(name, WHOLE)] for name in names]


def matrices_by_link(plan):
    sizes = Counter()
    for _, sender, receiver, size in plan.transfers():
        sizes[sender, receiver] += size / MATRIX.nbytes
    return +sizes


def test_copies_share_the_sending_and_replicas_share_what_is_sent():
    names = [f"w{number}" for number in range(8)]
    plan = make_plan([holding(*names)] * 4, [Chain([4, 5, 6], needing(*names))], MATRIX.nbytes)
    assert matrices_by_link(plan) == {(0, 4): 2, (1, 4): 2, (2, 4): 2, (3, 4): 2, (4, 5): 8, (5, 6): 8}


def test_colocated_ranks_are_sent_only_what_their_device_lacks():
    plan = make_plan([holding("a", "both"), holding("b", "both")], [Chain([0, 1], needing("a", "b", "both"))], 1 << 20)
    assert matrices_by_link(plan) == {(0, 1): 1, (1, 0): 1}
    plan = make_plan([holding("a"), holding("b"), holding("c")], [Chain([0, 1, 2], needing("a", "b", "c"))], 1 << 20)
    assert matrices_by_link(plan) == {(1, 0): 1, (2, 0): 1, (0, 1): 2, (1, 2): 2}


def test_all_stages_send_at_once_and_none_more_than_a_bucket_in_a_step():
    stages = [[f"layers.{4 * stage + layer}" for layer in range(4)] for stage in range(4)]
    chains = [Chain([rank], needing(*itertools.chain(*stages))) for rank in range(4, 12)]
    plan = make_plan([holding(*names) for names in stages], chains, MATRIX.nbytes)
    sends = Counter((step, sender) for step, sender, _, _ in plan.transfers())
    assert set(sends.values()) == {1}
    assert max(step for step, _ in sends) < 1.1 * 32  # each stage has 4 layers for each of 8 ranks


def test_elements_that_no_rank_has_or_that_two_slices_have_are_named():
    def rows(top, bottom):
        return Holdings({"w": MATRIX}, [Slice("w", Box(top, bottom, 0, 64))])

    with pytest.raises(RunError, match=r"No rank of the trainer has 64 of the elements of w\[0:64, 0:64\]"):
        make_plan([rows(0, 32), rows(33, 64)], [Chain([2], needing("w"))], 1 << 20)
    with pytest.raises(RunError, match=r"w\[31:32, 0:64\] is part of two"):
        make_plan([rows(0, 32), rows(31, 63)], [Chain([2], needing("w"))], 1 << 20)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 7))
def test_a_flat_range_is_at_most_three_boxes(start, length, columns):
    matrix, boxes = torch.arange(80 * columns).view(80, columns), boxes_of_range(start, start + length, columns)
    assert [value for box in boxes for value in box.of(matrix).flatten().tolist()] == list(range(start, start + length))
    assert len(boxes) <= 3


@pytest.mark.parametrize(
    "cut",
    [
        lambda tensor: tensor[1, 2:5],
        lambda tensor: tensor.narrow(2, 4, 4),
        lambda tensor: tensor.unbind()[2].chunk(2, 1)[1].T,
        lambda tensor: tensor[1:, :, 1::2].transpose(1, 2),
        lambda tensor: tensor.flatten()[13:30],
        lambda tensor: tensor.view(3, 6, 2, 4)[0, 3:, 1].unsqueeze(0),
    ],
)
def test_a_loader_cuts_from_a_partial_tensor_what_it_would_from_the_whole(cut):
    whole = torch.randn(3, 6, 8)
    box = box_around(cut(whole), columns=8)
    partial = as_tensor(Received("w", (3, 6, 8), {box: box.of(whole.view(18, 8)).clone()}))
    assert torch.equal(torch.empty(cut(whole).shape).copy_(cut(partial)), cut(whole))
    with pytest.raises(RunError, match="did not when the sync was planned"):
        partial.clone()


def test_a_checksum_is_the_sum_of_its_pieces_and_shows_a_misplaced_element():
    def checksum(matrix, boxes=(WHOLE,)):
        sums = {}
        for box in boxes:
            add_checksum(sums, "w", box, box.of(matrix))
        return sums["w"]

    matrix = torch.randn(MATRIX.shape).bfloat16()
    assert checksum(matrix, random_cuts(random.Random(5), WHOLE)) == checksum(matrix)
    wrong = [matrix.T, matrix.roll(1, 0), matrix.roll(1, 1), matrix.index_fill(0, torch.tensor([7]), 0)]
    assert len({checksum(other) for other in [matrix, *wrong]}) == 5
