"""Deals a batch out to the data-parallel ranks as micro-batches, and puts their answers back in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.workers import WorkerGroup, share
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import shape_of
from nemo_rl_mg.policy import microbatch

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
        self._check_ids(batch)
        plan = microbatch.plan(batch, self._recipe, self._shape)  # DP rank -> micro-batch -> sequences
        shared = []
        for microbatches in plan:
            batches = [batch.select(torch.tensor(sequences, dtype=torch.long)) for sequences in microbatches]
            shared.append(share(batches))
        results = wait(self._workers.submit_each(method, [shared[shard.dp_rank] for shard in self._shards]))

        of_shards = []
        order: list[int] = []
        for shard, result in zip(self._shards, results, strict=True):
            if shard.returns_results:
                of_shards.append(result)
                for sequences in plan[shard.dp_rank]:
                    order += sequences
        return Answers(results, of_shards, torch.tensor(order, dtype=torch.long))

    def _check_ids(self, batch: Batch) -> None:
        size = self._shape.vocab_size
        if len(batch) and not 0 <= batch.tokens.min() <= batch.tokens.max() < size:
            raise InputError(f"The batch has token ids outside the model's 0 to {size - 1}.")


def in_batch_order(batch: Batch, sequences: Tensor, *parts: Tensor) -> Tensor:
    """`parts` have a value for each response token of these sequences, in turn -> [R, ...].

    If the sequences are 2 0 1, the batch's are at the places 1 2 0.
    """
    rows = torch.cat(parts).split(batch.response_lengths[sequences].tolist())
    places = sequences.argsort().tolist()
    nothing = parts[0][:0]  # gives an empty batch its dtype and shape
    return torch.cat([nothing, *(rows[place] for place in places)])
