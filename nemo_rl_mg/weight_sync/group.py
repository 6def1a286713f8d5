"""What joins the two ends of a sync."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist

from nemo_rl_mg.distributed.groups import Address, connect_to_store
from nemo_rl_mg.resharding.wire import Wire


@dataclass(frozen=True)
class WeightSyncGroup:
    """The trainer's ranks, and after them any dedicated engine's. A colocated one is served by the rank beside it."""

    address: Address
    name: str
    size: int

    def join(self, rank: int, device: torch.device) -> Wire:
        """Returns once all have joined."""
        return Wire(connect_to_store(self.address, self.name), rank, self.size, device, self.is_cancelled)

    def cancel(self) -> None:
        """Every member stops waiting for the others. The group can't be used again."""
        connect_to_store(self.address, self.name).set("cancelled", "yes")

    def is_cancelled(self) -> bool:
        return self._store.check(["cancelled"])

    @cached_property
    def _store(self) -> dist.Store:
        """A connection of its own, since the wire's is busy for as long as that waits for a member."""
        return connect_to_store(self.address, self.name)


@dataclass
class SyncReport:
    """What one end tells the driver after a sync."""

    sent_bytes: int = 0  # over the wire
    # With `generation.verify_weight_sync`: by the first rank of a chain, and then by tensor.
    checksums: dict[int, dict[str, int]] = field(default_factory=dict)


@contextmanager
def copying_beside(group: WeightSyncGroup) -> Iterator[None]:
    """On one thread, if there is a transfer meanwhile. More would wait for each other on cores that it is using."""
    threads = torch.get_num_threads()
    torch._C.set_num_threads(1 if group.size > 1 else threads)  # vLLM disables the public name
    try:
        yield
    finally:
        torch._C.set_num_threads(threads)
