"""What `token_logprobs` refuses."""

import math

import torch
from torch import Tensor

from nemo_rl_mg.errors import InputError


def check_sampling(temperature: float, top_k: int | None, top_p: float) -> None:
    if not 0 < temperature < math.inf:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    if top_k is not None and (type(top_k) is not int or top_k < -1):
        raise InputError(f"top_k must be a whole number of at least 1, or None, -1 or 0 for no limit, not {top_k}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")


def check_shapes(hidden: Tensor, weight: Tensor, targets: Tensor, id_tables: dict[str, Tensor | None]) -> None:
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = [list(tensor.shape) for tensor in (hidden, weight, targets)]
        raise InputError(f"hidden, weight and targets must be [T, H], [V / TP, H] and [T], not {shapes}.")
    for name, ids in id_tables.items():
        if ids is not None and (ids.ndim != 2 or len(ids) != len(targets)):
            raise InputError(f"{name} must be [{len(targets)}, K], not {list(ids.shape)}.")


def check_ids(targets: Tensor, top_ids: Tensor | None, top_logprobs: int, vocab_size: int, rows: int) -> None:
    """`rows` are those of the weight on all ranks together."""
    if not 0 < vocab_size <= rows:
        raise InputError(f"vocab_size must be from 1 to the weight's {rows} rows, not {vocab_size}.")
    if not 0 <= top_logprobs <= vocab_size:
        raise InputError(f"top_logprobs must be from 0 to the vocabulary's {vocab_size}, not {top_logprobs}.")
    ids = targets if top_ids is None else torch.cat([targets, top_ids.flatten()])
    inside = ((ids >= 0) & (ids < vocab_size)).all()
    message = f"Every target must be an id from 0 to {vocab_size - 1}."
    if not ids.is_cpu:
        torch._assert_async(inside, message)  # reading it here would stall the device
    elif not inside:
        raise InputError(message)
