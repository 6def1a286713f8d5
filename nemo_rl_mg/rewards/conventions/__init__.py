"""What verl, TRL and slime each pass to a reward function. calling.py chooses among them."""

from collections.abc import Sequence
from typing import NamedTuple


class Arguments(NamedTuple):
    """Of one call."""

    standard: dict[str, object]  # what the other trainer would pass by keyword, so `**kwargs` gets these too
    on_request: dict[str, object]  # only for a parameter of that name
    positional: tuple[object, ...] = ()
    logged: Sequence[dict[str, object]] = ()  # for each sample, the metrics that the call logs as it runs
