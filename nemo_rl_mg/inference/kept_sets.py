"""The set that each token was drawn from, out of vLLM's two reports of it, as a `Completion` holds it.

A set must leave one of the `width` columns free, or its row is all −1. A full row of top log-probs may have been cut
short, and masks follow the same rule so that the trainer replays the same tokens' sets either way.
"""

import itertools

import numpy as np


def from_top_logprobs(top_ids: np.ndarray, top_logprobs: np.ndarray) -> np.ndarray:
    """Both [T, width], where a token that was filtered out has a log-prob of −inf -> [T, width]."""
    is_kept = np.isfinite(top_logprobs)
    fits = ~is_kept.all(1, keepdims=True)
    return np.where(is_kept & fits, top_ids, -1)


def from_sampling_mask(sets: list[list[int]], width: int) -> np.ndarray:
    """T sets of any size -> [T, width]. With a width of 3, [[4, 9], [1, 2, 7]] gives [[4, 9, −1], [−1, −1, −1]]."""
    fitting = [ids if len(ids) < width else [] for ids in sets]
    sizes = np.array([len(ids) for ids in fitting])
    is_filled = np.arange(width) < sizes[:, None]
    kept = np.full((len(sets), width), -1, np.int32)
    kept[is_filled] = np.fromiter(itertools.chain.from_iterable(fitting), np.int32)
    return kept
