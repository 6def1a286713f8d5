"""The trainer's end of a sync. It runs beside each trainer rank."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from nemo_rl_mg.resharding.exchange import Exchange, Read, own_pieces
from nemo_rl_mg.resharding.plan import Schedule
from nemo_rl_mg.weight_sync.checksums import add_checksum
from nemo_rl_mg.weight_sync.group import SyncReport, WeightSyncGroup, copying_beside
from nemo_rl_mg.weight_sync.handover import TrainerEnd

if TYPE_CHECKING:
    from nemo_rl_mg.models.held_weights import HeldWeights


class Sender:
    """It sends its slices to those that need them. For a colocated engine, it also receives and passes on buckets."""

    def __init__(
        self,
        held_weights: Callable[[], "HeldWeights"],
        device: torch.device,
        group: WeightSyncGroup,
        schedule: Schedule,
        invitation: bytes | None,
    ) -> None:
        """`invitation` is from the engine on its device, if there is one. Returns once the group has all its ranks."""
        self._held_weights = held_weights
        self._group = group
        self._engine = TrainerEnd(invitation, device, group) if invitation else None
        self._wire = group.join(schedule.rank, device)
        self._exchange = Exchange(schedule, self._wire, is_shared=self._engine is not None)

    def send(self, verify: bool) -> SyncReport:
        read = self._held_weights().read
        sent_before = self._wire.sent_bytes
        with self._exchange.releasing(), copying_beside(self._group):
            if self._engine:
                self._engine.hand_over(self._exchange, read)
            else:
                for _ in self._exchange.run(read):  # nothing arrives
                    pass
        checksums = _checksums(self._exchange.schedule, read) if verify else {}
        return SyncReport(self._wire.sent_bytes - sent_before, checksums)


def _checksums(schedule: Schedule, read: Read) -> dict[int, dict[str, int]]:
    """Of all that this rank gives to the first rank of each chain. The chain's other ranks must end with the same."""
    given = []
    for messages in schedule.sends.values():
        given += [(message.receiver, piece) for message in messages for piece in message.pieces]
    if schedule.chain[:1] == [schedule.rank]:
        given += [(schedule.rank, piece) for bucket in schedule.buckets for piece in own_pieces(schedule, bucket)]

    checksums: dict[int, dict[str, int]] = {}
    for receiver, piece in given:
        add_checksum(checksums.setdefault(receiver, {}), piece.name, piece.box, read(piece.name, piece.box))
    return checksums
