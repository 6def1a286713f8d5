"""Carries out one rank's part of a plan."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_mg.distributed.allocator import no_expandable_segments
from nemo_rl_mg.progress import mark_progress
from nemo_rl_mg.resharding.plan import Bucket, Message, Piece, Schedule, aligned
from nemo_rl_mg.resharding.slices import Box, Received, Slice
from nemo_rl_mg.resharding.wire import Transfers, Wire

Read = Callable[[str, Box], Tensor]  # a part of a slice that this rank holds, as a matrix


class Arrival(NamedTuple):
    index: int  # type: ignore[assignment]  # of the bucket, in the schedule
    data: Tensor


class Exchange:
    """It has two buffers for each direction, so that it works on one while the other is on the wire."""

    def __init__(self, schedule: Schedule, wire: Wire, is_shared: bool = False) -> None:
        """With `is_shared`, another process can open `incoming`."""
        self.schedule = schedule
        self.incoming: list[Tensor] = []
        self._outgoing = [torch.empty(0, dtype=torch.uint8, device=wire.device)] * 2
        self._wire = wire
        self._is_shared = is_shared
        self._position = schedule.chain.index(schedule.rank) if schedule.chain else 0
        self._arriving = {bucket.step + self._position: index for index, bucket in enumerate(schedule.buckets)}

    def allocate(self) -> None:
        size = max((bucket.size for bucket in self.schedule.buckets), default=0)
        if not self.incoming:
            self.incoming = [_new_buffer(size, self._wire.device, self._is_shared) for _ in range(2)]

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Around a run. A GPU's memory is needed between runs. A host's costs more to get again than to keep."""
        try:
            yield
        except BaseException:
            self._wire.close()  # the ranks are no longer in step, and a transfer may be under way
            raise
        finally:
            if self._wire.device.type != "cpu":
                self.incoming = []
                self._outgoing = [self._outgoing[0].new_empty(0)] * 2

    def run(self, read: Read) -> Iterator[Arrival]:
        """Each bucket that this rank needs. Its memory is reused once the next has been asked for."""
        self.allocate()
        # In the step after a bucket arrives, it is passed on and handed to the caller.
        steps = sorted({*self.schedule.sends, *self._arriving, *(step + 1 for step in self._arriving)})
        if not steps:
            return
        sends = self._pack(steps[0], read)
        for step, next_step in itertools.zip_longest(steps, steps[1:]):
            arriving = self._arrival(step)
            arrived = self._arrival(step - 1)
            transfer = self._wire.start(sends + self._passing_on(arrived), self._receives(arriving))
            if arriving:
                for piece in own_pieces(self.schedule, self.schedule.buckets[arriving.index]):
                    _view(piece, arriving.data, piece.offset).copy_(read(piece.name, piece.box))
            if next_step is not None:
                sends = self._pack(next_step, read)
            if arrived:
                yield arrived
            self._wire.wait(transfer)
            mark_progress()

    def _arrival(self, step: int) -> Arrival | None:
        index = self._arriving.get(step)
        return None if index is None else Arrival(index, self.incoming[index % 2])

    def _receives(self, arriving: Arrival | None) -> Transfers:
        if arriving is None:
            return []
        rank = self.schedule.rank
        bucket = self.schedule.buckets[arriving.index]
        if self._position == 0:
            messages = [message for message in bucket.messages if message.sender != rank]
            return [(message.sender, arriving.data[message.start : message.stop]) for message in messages]
        sender = self.schedule.chain[self._position - 1]
        return [(sender, arriving.data[span.start : span.stop]) for span in bucket.passed[rank]]

    def _passing_on(self, arrived: Arrival | None) -> Transfers:
        if arrived is None or self.schedule.rank == self.schedule.chain[-1]:
            return []
        receiver = self.schedule.chain[self._position + 1]
        spans = self.schedule.buckets[arrived.index].passed[receiver]
        return [(receiver, arrived.data[span.start : span.stop]) for span in spans]

    def _pack(self, step: int, read: Read) -> Transfers:
        """A message of one contiguous piece goes straight from the weight. The others are copied together."""
        messages = self.schedule.sends.get(step, [])
        size = sum(aligned(message.stop - message.start) for message in messages)
        self._outgoing.reverse()  # the other one may be on the wire
        if len(self._outgoing[0]) < size:
            self._outgoing[0] = self._outgoing[0].new_empty(size)
        free = self._outgoing[0]

        sends = []
        for message in messages:
            first, *others = message.pieces
            only = None if others else read(first.name, first.box)
            if only is not None and only.is_contiguous():
                data = only.view(-1).view(torch.uint8)
            else:
                data = free[: message.stop - message.start]
                free = free[aligned(len(data)) :]
                _copy_into(data, message, read)
            sends.append((message.receiver, data))
        return sends


def own_pieces(schedule: Schedule, bucket: Bucket) -> Iterator[Piece]:
    """Those that a rank puts into its bucket from its own weights."""
    for message in bucket.messages:
        if schedule.rank == schedule.chain[0]:
            is_own = message.sender == schedule.rank
        else:
            is_own = not any(message.start in span for span in bucket.passed[schedule.rank])
        if is_own:
            yield from message.pieces


def unpack(bucket: Bucket, data: Tensor) -> Iterator[Received]:
    """A slice that came in one piece is a view of `data`."""
    for name, slices in itertools.groupby(bucket.slices, key=lambda entry: entry[0].name):
        entries = list(slices)
        _, first_pieces = entries[0]
        matrices = {needed.box: _assemble(needed, pieces, data) for needed, pieces in entries}
        yield Received(name, first_pieces[0].info.shape, matrices)


def _assemble(needed: Slice, pieces: list[Piece], data: Tensor) -> Tensor:
    if len(pieces) == 1:
        return _view(pieces[0], data, pieces[0].offset)
    matrix = data.new_empty(needed.box.shape, dtype=pieces[0].info.dtype)
    for piece in pieces:
        piece.box.within(needed.box).of(matrix).copy_(_view(piece, data, piece.offset))
    return matrix


def _copy_into(data: Tensor, message: Message, read: Read) -> None:
    for piece in message.pieces:
        _view(piece, data, piece.offset - message.start).copy_(read(piece.name, piece.box))


def _view(piece: Piece, data: Tensor, offset: int) -> Tensor:
    return data[offset : offset + piece.nbytes].view(piece.info.dtype).view(piece.box.shape)


def _new_buffer(size: int, device: torch.device, is_shared: bool) -> Tensor:
    if is_shared and device.type == "cpu" and size:  # any of a GPU's memory has a handle
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
    with no_expandable_segments():
        return torch.empty(size, dtype=torch.uint8, device=device)
