"""Checksums that add up: a slice's is the sum of its pieces', however it is cut."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.resharding.slices import Box
from nemo_rl_mg.weight_sync.group import SyncReport

MODULUS = 1 << 64  # at which torch's sums wrap around
MULTIPLIER = 0x2545F4914F6CDD1D  # any large odd number
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
WORKSPACE_BYTES = 32 << 20


def add_checksum(sums: dict[str, int], name: str, box: Box, matrix: Tensor) -> None:
    """Each element's bits count with a factor for its row and one for its column, so a misplaced one shows too."""
    bits = matrix.view(INTEGERS[matrix.dtype.itemsize])
    column_factors = _factors(box.left, box.right, matrix.device)
    total = sums.get(name, 0)
    for part in box.split(column_factors.nbytes, WORKSPACE_BYTES):
        by_row = (part.within(box).of(bits) * column_factors).sum(1)
        # Other factors than the columns', or a transposed matrix would have the same sum.
        total += int((by_row * _factors(-part.bottom, -part.top, matrix.device).flip(0)).sum())
    sums[name] = total % MODULUS


def compare_checksums(of_trainer: Sequence[SyncReport], of_engines: Sequence[SyncReport]) -> None:
    sent: dict[tuple[int, str], int] = {}
    for report in of_trainer:
        for chain, sums in report.checksums.items():
            for name, value in sums.items():
                sent[chain, name] = (sent.get((chain, name), 0) + value) % MODULUS
    for rank, report in enumerate(of_engines):
        for chain, sums in report.checksums.items():
            for name, value in sums.items():
                if value != sent.get((chain, name)):
                    raise RunError(f"generator-{rank} got other values of {name} than the trainer has.")


def _factors(start: int, stop: int, device: torch.device) -> Tensor:
    """Odd, so that no change of a single element is lost, and in no simple pattern."""
    mixed = torch.arange(start, stop, device=device) * MULTIPLIER
    return ((mixed ^ (mixed >> 29)) * MULTIPLIER) | 1
