"""Deals a batch out to the data-parallel ranks as micro-batches, and puts their answers back in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch, Stretch, Stretches
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import Call, wait
from nemo_rl_mg.distributed.object_store import ArraysLost, StoredArray, fetch
from nemo_rl_mg.distributed.workers import Shared, WorkerGroup, share
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.policy import microbatch
from nemo_rl_mg.policy.packing import Bin

if TYPE_CHECKING:
    from nemo_rl_mg.policy.worker import PolicyWorker


@dataclass(frozen=True)
class Answers[Result]:
    of_all_ranks: list[Result]
    of_shards: list[Result]  # from the one rank of each data-parallel shard that returns results
    sequences: Tensor  # [S]: the batch's sequences, in the order in which those answers have them


class Dispatcher:
    def __init__(self, workers: "WorkerGroup[PolicyWorker]", recipe: ResolvedRecipe) -> None:
        self._workers = workers
        self._recipe = recipe
        self._shape = shape_of(recipe)
        self._shards = workers.call(lambda worker: worker.shard())

    def run[Result](self, batch: Batch, method: "Callable[[PolicyWorker, list[Batch]], Result]") -> Answers[Result]:
        """Each rank runs `method` on the micro-batches of its shard."""
        plan, arguments = self._deal(batch)
        results = _wait(self._workers.submit_each(partial(_fetch_and_run, method), arguments))

        of_shards = []
        order: list[int] = []
        for shard, result in zip(self._shards, results, strict=True):
            if shard.returns_results:
                of_shards.append(result)
                order += _in_turn(plan[shard.dp_rank])
        return Answers(results, of_shards, torch.tensor(order, dtype=torch.long))

    def run_and_store(
        self, batch: Batch, method: "Callable[[PolicyWorker, list[Batch]], list[Tensor]]", fields: int
    ) -> list[Stretches]:
        """Like `run`, for a method that gives this many per-token fields on the ranks that return results.

        They stay on those ranks' nodes, a sequence to an array, so that a rank of any layout can fetch just its own.
        """
        plan, arguments = self._deal(batch)
        orders = [_in_turn(plan[shard.dp_rank]) if shard.returns_results else [] for shard in self._shards]
        counts = [fields * len(order) for order in orders]
        storings = self._workers.store_each(partial(_run_and_split, method), arguments, counts)
        results = _wait([storing.call for storing in storings])

        arrays: dict[tuple[int, int], StoredArray] = {}  # by field and sequence
        for order, storing, result in zip(orders, storings, results, strict=True):
            keys = [(field, sequence) for field in range(fields) for sequence in order]
            arrays.update(zip(keys, storing.arrays(result), strict=True))
        return [
            Stretches.of([[Stretch.whole(arrays[field, sequence])] for sequence in range(len(batch))])
            for field in range(fields)
        ]

    def _deal(self, batch: Batch) -> tuple[list[list[Bin]], list[Shared[list[Batch]]]]:
        """The sequences of each micro-batch of each data-parallel rank, and each rank's micro-batches."""
        self._check_ids(batch)
        if not self._recipe.generation.replay_routes:  # as for a critic or a teacher
            batch = batch.without("routes")
        plan = microbatch.plan(batch, self._recipe, self._shape)
        shared = []
        for microbatches in plan:
            batches = [batch.select(torch.tensor(sequences, dtype=torch.long)) for sequences in microbatches]
            shared.append(share(batches))
        return plan, [shared[shard.dp_rank] for shard in self._shards]

    def _check_ids(self, batch: Batch) -> None:
        size = self._shape.vocab_size
        if len(batch) and not 0 <= batch.tokens.min() <= batch.tokens.max() < size:
            raise InputError(f"The batch has token ids outside the model's 0 to {size - 1}.")


def _in_turn(microbatches: list[Bin]) -> list[int]:
    return [sequence for sequences in microbatches for sequence in sequences]


def _wait[Result](calls: Sequence[Call[Result]]) -> list[Result]:
    """Lost arrays are no fault of the rank that missed them. They count as a death, after which a run restarts."""
    try:
        return wait(calls)
    except RunError as error:
        cause = getattr(error.__cause__, "cause", None)  # what the rank raised, inside Ray's error
        if isinstance(cause, ArraysLost):
            raise ArraysLost(*cause.args) from error
        raise


def _fetch_and_run[Result](
    method: "Callable[[PolicyWorker, list[Batch]], Result]", worker: "PolicyWorker", batches: list[Batch]
) -> Result:
    """On a rank. Left to the micro-batches, their arrays would come over the network one at a time."""
    fetch(array for batch in batches for array in batch.arrays)
    return method(worker, batches)


def _run_and_split(
    method: "Callable[[PolicyWorker, list[Batch]], list[Tensor]]", worker: "PolicyWorker", batches: list[Batch]
) -> list[np.ndarray]:
    """On a rank: the first field of each sequence, then the second of each, and so on."""
    lengths = [length for batch in batches for length in batch.response_lengths.tolist()]
    fields = _fetch_and_run(method, worker, batches)
    return [part.numpy() for values in fields for part in values.split(lengths)]


def in_batch_order(batch: Batch, sequences: Tensor, *parts: Tensor) -> Tensor:
    """`parts` have a value for each response token of these sequences, in turn -> [R, ...].

    If the sequences are 2 0 1, the batch's are at the places 1 2 0.
    """
    rows = torch.cat(parts).split(batch.response_lengths[sequences].tolist())
    places = sequences.argsort().tolist()
    nothing = parts[0][:0]  # gives an empty batch its dtype and shape
    return torch.cat([nothing, *(rows[place] for place in places)])
