"""Works out, once, which rank sends which slice to whom, and when. It sees only names and shapes.

Ranks that need the same slices, such as rank 3 of every replica of an engine, form a *chain*. Their slices are put in
buckets. A chain's first rank gets each bucket from the ranks that hold its pieces, and each rank passes it on to the
next, one step later. That is a pipelined broadcast, as NCCL's own is, and it needs no process group for each chain.

    step      0         1         2         3
    holders   a ──┐     b ──┐
    chain[0]      ▼ a ──┐   ▼ b ──┐
    chain[1]            ▼ a ──┐   ▼ b ──┐
    chain[2]                  ▼ a       ▼ b

So in a step, a rank receives at most one bucket, passes one on, and sends one bucket's worth of what it holds.
Nothing is sent to a rank that holds it already.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.resharding.slices import Box, Holdings, Slice, TensorInfo, all_tensors, first_overlap

ALIGNMENT = 16  # of each piece's first byte, so that the bytes can be viewed as any dtype
LARGE_PIECE_BYTES = 512 << 10  # such a piece is a message of its own, which spares its sender a copy

Need = list[Slice]  # slices that must arrive in one bucket
Holders = frozenset[int]


@dataclass(frozen=True)
class Chain:
    ranks: list[int]
    needs: list[Need]  # of each of them


@dataclass(slots=True)
class Piece:
    """The part of a needed slice that one rank holds."""

    name: str
    box: Box
    info: TensorInfo  # of the whole tensor
    offset: int = 0  # of its first byte in its bucket

    @property
    def nbytes(self) -> int:
        return self.box.size * self.info.dtype.itemsize


class Message(NamedTuple):
    """Pieces that lie end to end in a bucket, at `start:stop`."""

    sender: int
    receiver: int
    start: int
    stop: int
    pieces: list[Piece]


@dataclass
class Bucket:
    slices: list[tuple[Slice, list[Piece]]] = field(default_factory=list)
    size: int = 0
    step: int = 0  # in which the chain's first rank gets it
    messages: list[Message] = field(default_factory=list)  # that fill it there. One from that rank itself is a copy.
    # For each later rank of the chain, the bytes that it is passed. It holds the rest itself.
    passed: dict[int, list[range]] = field(default_factory=dict)

    def passed_bytes(self, rank: int) -> int:
        return sum(map(len, self.passed[rank]))


@dataclass(frozen=True)
class Schedule:
    """One rank's part of a plan."""

    rank: int
    sends: dict[int, list[Message]]  # by step
    chain: list[int]  # the ranks of its chain. It is empty, as the buckets are, for a rank that needs nothing.
    buckets: list[Bucket]


@dataclass(frozen=True)
class Plan:
    schedules: list[Schedule]  # by rank

    def transfers(self) -> Iterator[tuple[int, int, int, int]]:
        """The step, the sender, the receiver and the bytes of everything that goes from one rank to another."""
        for schedule in self.schedules:
            for step, messages in schedule.sends.items():
                for message in messages:
                    yield step, message.sender, message.receiver, message.stop - message.start
            if schedule.chain and schedule.rank != schedule.chain[0]:
                position = schedule.chain.index(schedule.rank)
                sender = schedule.chain[position - 1]
                for bucket in schedule.buckets:
                    yield bucket.step + position, sender, schedule.rank, bucket.passed_bytes(schedule.rank)


def make_plan(holdings: Sequence[Holdings], chains: Sequence[Chain], bucket_bytes: int) -> Plan:
    """`holdings` are those of the first ranks. A chain's ranks may be among them, or come after them.

    Every element that is needed must come from exactly one place, or this raises and names it.
    """
    ranks = max(len(holdings), *(max(chain.ranks) + 1 for chain in chains))
    sources = _Sources(holdings)
    drafts = []
    for number, chain in enumerate(chains):
        own = deque(_fill_buckets(chain, sources, bucket_bytes))
        # Each chain starts at another layer, or all would wait for the same pipeline stage.
        own.rotate(-(number * len(own) // len(chains)))
        drafts.append(own)
    buckets = [[draft.bucket for draft in own] for own in drafts]
    _choose_steps_and_senders(drafts, ranks, bucket_bytes)

    sends: list[dict[int, list[Message]]] = [{} for _ in range(ranks)]
    for of_chain in buckets:
        for bucket in of_chain:
            for message in bucket.messages:
                if message.sender != message.receiver:
                    sends[message.sender].setdefault(bucket.step, []).append(message)
    schedules = [Schedule(rank, sends[rank], [], []) for rank in range(ranks)]
    for chain, of_chain in zip(chains, buckets, strict=True):
        for rank in chain.ranks:
            schedules[rank] = Schedule(rank, sends[rank], chain.ranks, of_chain)
    return Plan(schedules)


def aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


class _Sources:
    """Who holds each slice. Data-parallel copies hold the very same ones."""

    def __init__(self, holdings: Sequence[Holdings]) -> None:
        self.tensors = all_tensors(holdings)
        ranks_by_slice: dict[Slice, list[int]] = defaultdict(list)
        for rank, held in enumerate(holdings):
            for one in held.slices:
                ranks_by_slice[one].append(rank)

        self._boxes: dict[str, dict[Box, Holders]] = defaultdict(dict)
        for (name, box), ranks in ranks_by_slice.items():
            self._boxes[name][box] = frozenset(ranks)
        for name, boxes in self._boxes.items():
            if overlap := first_overlap(boxes):
                raise RunError(f"{Slice(name, overlap)} is part of two different slices of the trainer's.")

    def pieces_of(self, needed: Slice) -> list[tuple[Piece, Holders]]:
        pieces = []
        for box, holders in self._boxes[needed.name].items():
            if part := box.intersection(needed.box):
                pieces.append((Piece(needed.name, part, self.tensors[needed.name]), holders))
        missing = needed.box.size - sum(piece.box.size for piece, _ in pieces)
        if missing:
            raise RunError(f"No rank of the trainer has {missing} of the elements of {needed}.")
        return pieces


@dataclass
class _Section:
    """The pieces of a bucket that the same ranks hold. One of those sends them all."""

    holders: Holders
    pieces: list[Piece]
    size: int = 0


@dataclass
class _Draft:
    """A bucket that has no step and no senders yet."""

    chain: Chain
    bucket: Bucket
    sections: list[_Section]


def _fill_buckets(chain: Chain, sources: _Sources, bucket_bytes: int) -> Iterator[_Draft]:
    """A need is never split: one that is larger than a bucket gets a larger bucket to itself."""
    bucket = Bucket()
    by_holders: dict[Holders, list[Piece]] = defaultdict(list)
    for need in chain.needs:
        found = {needed: sources.pieces_of(needed) for needed in need}
        size = sum(aligned(piece.nbytes) for pieces in found.values() for piece, _ in pieces)
        if bucket.slices and bucket.size + size > bucket_bytes:
            yield _lay_out(chain, bucket, by_holders)
            bucket = Bucket()
            by_holders = defaultdict(list)
        bucket.size += size
        for needed, pieces in found.items():
            bucket.slices.append((needed, [piece for piece, _ in pieces]))
            for piece, holders in pieces:
                by_holders[holders].append(piece)
    if bucket.slices:
        yield _lay_out(chain, bucket, by_holders)


def _lay_out(chain: Chain, bucket: Bucket, by_holders: dict[Holders, list[Piece]]) -> _Draft:
    """Gives each piece its place in the bucket."""
    sections = [_Section(holders, pieces) for holders, pieces in by_holders.items()]
    bucket.passed = {rank: [] for rank in chain.ranks[1:]}
    offset = 0
    for section in sections:
        start = offset
        for piece in sorted(section.pieces, key=_is_large):  # so that the small ones make one message
            piece.offset = offset
            offset += aligned(piece.nbytes)
        section.size = offset - start
        for rank, spans in bucket.passed.items():
            if rank not in section.holders:
                _extend(spans, range(start, offset))
    return _Draft(chain, bucket, sections)


def _extend(spans: list[range], span: range) -> None:
    """Neighbours are joined, so a rank that holds nothing is passed a bucket in one message."""
    if spans and spans[-1].stop == span.start:
        span = range(spans.pop().start, span.stop)
    spans.append(span)


def _is_large(piece: Piece) -> bool:
    return piece.nbytes >= LARGE_PIECE_BYTES


def _choose_steps_and_senders(drafts: list[deque[_Draft]], ranks: int, bucket_bytes: int) -> None:
    """In each step, each chain takes its next bucket, unless all the holders of some part of it are busy."""
    total_bytes = [0] * ranks  # that each rank sends in the whole plan. What it passes on is known already.
    for own in drafts:
        for draft in own:
            for sender, receiver in itertools.pairwise(draft.chain.ranks):
                total_bytes[sender] += draft.bucket.passed_bytes(receiver)

    step = 0
    while any(drafts):
        step_bytes: Counter[int] = Counter()
        for own in sorted(filter(None, drafts), key=len, reverse=True):  # the chain that is furthest behind goes first
            draft = own[0]
            senders = _free_senders(draft, total_bytes, step_bytes, bucket_bytes)
            if senders is None:
                continue
            own.popleft()
            receiver = draft.chain.ranks[0]
            draft.bucket.step = step
            for section, sender in zip(draft.sections, senders, strict=True):
                draft.bucket.messages += _messages(section, sender, receiver)
                if sender != receiver:
                    total_bytes[sender] += section.size
                    step_bytes[sender] += section.size
        step += 1


def _free_senders(
    draft: _Draft, total_bytes: list[int], step_bytes: Counter[int], bucket_bytes: int
) -> list[int] | None:
    """For each section, the holder that sends least so far, of those that have room for it in this step."""
    receiver = draft.chain.ranks[0]
    added: Counter[int] = Counter()  # by this bucket's earlier sections
    senders = []
    for section in draft.sections:
        if receiver in section.holders:
            senders.append(receiver)
            continue
        room = bucket_bytes - section.size
        # An idle rank is free even for a bucket that is larger than the others.
        free = [rank for rank in section.holders if rank not in step_bytes or step_bytes[rank] + added[rank] <= room]
        if not free:
            return None
        sender = min(free, key=lambda rank: (total_bytes[rank] + added[rank], rank))
        added[sender] += section.size
        senders.append(sender)
    return senders


def _messages(section: _Section, sender: int, receiver: int) -> list[Message]:
    small = [piece for piece in section.pieces if not _is_large(piece)]
    groups = [small] if small else []
    groups += [[piece] for piece in section.pieces if _is_large(piece)]
    return [
        Message(sender, receiver, pieces[0].offset, pieces[-1].offset + pieces[-1].nbytes, pieces) for pieces in groups
    ]
