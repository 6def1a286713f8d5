"""The policy as one object, whatever its ranks."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

import ray
import torch
from torch import Tensor

from nemo_rl_mg import files
from nemo_rl_mg.batch import Batch, Stretches
from nemo_rl_mg.config import RecipeSource, ResolvedRecipe, Role, load_recipe
from nemo_rl_mg.distributed import object_store
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import run_in
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.models.source import Source
from nemo_rl_mg.policy import launch, manifest
from nemo_rl_mg.policy.dispatch import Dispatcher, in_batch_order
from nemo_rl_mg.policy.messages import CriticLoss, Loss, Part, ScoringOptions
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.scores import Scores

if TYPE_CHECKING:
    from nemo_rl_mg.policy.worker import PolicyWorker

Folder = str | os.PathLike[str]

PARTS: tuple[Part, ...] = ("weights", "optimizer")


class Policy:
    """A Megatron model and its optimizer, in Ray actors. Use it in a `with` block, which ends them."""

    def __init__(
        self,
        recipe: RecipeSource,
        overrides: Iterable[str] = (),
        *,
        cluster: Cluster | None = None,
        role: Role = "policy",
    ) -> None:
        """A run gives each of its models the `cluster` that they share, and a resolved recipe."""
        if cluster is None or not isinstance(recipe, ResolvedRecipe):
            recipe = resolve(load_recipe(recipe, overrides))
        self.recipe = recipe
        self.shape = shape_of(recipe)
        self.changes = 0  # of the weights, so far. It tells an engine's copy of them from a stale one.
        self._on_host: set[Part] = set()
        self._wanted_on_host: set[Part] = set()
        if role != "policy" and recipe.generation.offload:
            self._wanted_on_host = set(PARTS)  # a critic or a teacher is on the device only while it works

        with ExitStack() as exits:
            if cluster is None:
                Source(recipe.model, recipe.has_mtp).check()
                ends_ray = not ray.is_initialized()
                cluster = exits.enter_context(Cluster(recipe))
                if ends_ray:
                    exits.callback(object_store.rescue)  # a generator's batch may be used after this has closed
            self.cluster = cluster
            self.workers = launch.start_ranks(cluster, recipe, role)
            exits.callback(self.workers.kill)
            self._dispatcher = Dispatcher(self.workers, recipe)
            self._move()
            self._exits = exits.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._exits.close()

    def logprobs(self, batch: Batch, *, reference: bool = False, unfiltered: bool = False) -> Tensor:
        """[R]: each response token's log-prob, under the recipe's temperature, top-k and top-p.

        With `unfiltered`, under the temperature alone. With `reference`, under that and the initial weights.
        """
        options = ScoringOptions(top_ids=None)
        if reference or unfiltered:
            options |= {"top_k": None, "top_p": 1.0, "kept_ids": None}
        return self.scores(batch, reference=reference, **options).logprobs

    def scores(self, batch: Batch, *, reference: bool = False, **options: Unpack[ScoringOptions]) -> Scores:
        """Of each response token. `options` are those of `token_logprobs`, in the place of the recipe's."""
        if reference and not (self.recipe.algorithm.kl_coef or self.recipe.model.lora):
            raise InputError("The initial weights are kept only if algorithm.kl_coef is above 0.")
        with self.on_device("weights"):
            answers = self._dispatcher.run(batch, lambda worker, batches: worker.scores(batches, reference, options))
        first, *others = (scores for scores in answers.of_shards if scores is not None)
        return first.map(partial(in_batch_order, batch, answers.sequences), *others)

    def stored_top_logprobs(self, batch: Batch, count: int, vocab_size: int) -> tuple[Stretches, Stretches]:
        """[R, count] each: the likeliest ids and their log-probs, as fields that stay on this model's nodes."""
        options = ScoringOptions(top_logprobs=count, vocab_size=vocab_size)

        def top_logprobs(worker: "PolicyWorker", batches: list[Batch]) -> list[Tensor]:
            scores = worker.scores(batches, False, options)
            if scores is None:
                return []
            assert scores.top_ids is not None and scores.top_logprobs is not None
            return [scores.top_ids.int(), scores.top_logprobs]

        with self.on_device("weights"):
            ids, logprobs = self._dispatcher.run_and_store(batch.without(*batch.per_token), top_logprobs, fields=2)
        return ids, logprobs

    def values(self, batch: Batch) -> Tensor:
        """[R]: a critic's, of the state from which each response token was sampled."""
        with self.on_device("weights"):
            answers = self._dispatcher.run(batch, lambda worker, batches: worker.values(batches))
        parts = [answer.values for answer in answers.of_shards if answer is not None]
        return in_batch_order(batch, answers.sequences, *parts)

    def update(
        self, batch: Batch, loss: Loss | CriticLoss, *, unfiltered: bool = False, entropy: bool = False
    ) -> dict[str, float]:
        """One optimizer step on the mean of `loss(scores, microbatch)`, which gives a value for each response token.

        The loss sees whole sequences. It may also give a mapping of per-token metrics, whose means are returned with
        the rest. If the batch has the per-token field `loss_weights`, the weighted sum takes the place of the mean.
        `unfiltered` and `entropy` add those fields to the scores.
        """
        self.changes += 1
        return self._run_loss(batch, loss, {"unfiltered": unfiltered, "entropy": entropy}, step=True)

    def evaluate(
        self, batch: Batch, loss: Loss | CriticLoss, *, unfiltered: bool = False, entropy: bool = False
    ) -> dict[str, float]:
        """The metrics of `update`, with no backward pass and no step."""
        return self._run_loss(batch, loss, {"unfiltered": unfiltered, "entropy": entropy}, step=False)

    def layer_outputs(self, tokens: Tensor) -> dict[int, Tensor]:
        """The residual stream [tokens, H] of one sequence: under 0 after the embedding, and then after each layer."""
        batch = Batch.from_sequences([tokens], [tokens[:1]])  # a last token is never computed, so one is added
        with self.on_device("weights"):
            answers = self._dispatcher.run(batch, lambda worker, batches: worker.layer_outputs(batches))
        streams = {number: torch.zeros(len(tokens), self.shape.hidden_size) for number in range(self.shape.layers + 1)}
        for layers in answers.of_all_ranks:  # each has some of the layers, and some of the tokens
            for number, (positions, hidden_states) in layers.items():
                is_real = positions < len(tokens)
                streams[number][positions[is_real]] = hidden_states[is_real]
        return streams

    def peak_flops(self) -> float | None:
        """Of one device, in a second."""
        return self.workers.call(lambda worker: worker.peak_flops())[0]

    def save(self, folder: Folder) -> None:
        """The weights and the optimizer's state, for `load` in any layout."""
        with files.new_folder(Path(folder).absolute()) as draft:
            self.start_save(draft)
            self.finish_save()

    def start_save(self, folder: Path) -> None:
        """Returns once the ranks have a copy of the state on the host, which they then write in the background."""
        with self.on_device():
            self.workers.call(lambda worker: worker.start_save(folder), may_stall=True)

    def finish_save(self, wait: bool = True) -> None:
        """Raises what has gone wrong in the background."""
        self.workers.call(lambda worker: worker.finish_save(wait), may_stall=True)

    def load(self, folder: Folder, *, weights_only: bool = False) -> None:
        """What `save` wrote. If it is damaged, nothing changes.

        With `weights_only`, the optimizer starts afresh, and these weights become the reference.
        """
        path = Path(folder).absolute()
        ranks = len(self.workers)
        wait(run_in(self.workers.processes, lambda rank: manifest.verify(path, rank, ranks)), may_stall=True)
        self.changes += 1
        with self.on_device():
            if weights_only:
                self.workers.call(lambda worker: worker.start_from(path), may_stall=True)
            else:
                self.workers.call(lambda worker: worker.load(path), may_stall=True)

    def export(self, folder: Folder, *, replace: bool = False) -> None:
        """The weights as a Hugging Face folder, with the tokenizer."""
        with files.new_folder(Path(folder).absolute(), replace) as draft, self.on_device("weights"):
            self.workers.call(lambda worker: worker.export(draft))

    def export_adapter(self, folder: Folder, *, replace: bool = False) -> None:
        """The LoRA adapters alone, as a folder that PEFT loads."""
        if not self.recipe.model.lora:
            raise InputError("There is no adapter without model.lora.")
        with files.new_folder(Path(folder).absolute(), replace) as draft, self.on_device("weights"):
            self.workers.call(lambda worker: worker.export_adapter(draft), may_stall=True)

    def keep_on_host(self, *parts: Part) -> None:
        """From now on, hold just these on the host, if engines share its devices and `generation.offload` says so."""
        if self._offloads_for_engines:
            self._wanted_on_host = set(parts)
            self._move()

    def offloaded(self, *parts: Part) -> AbstractContextManager[None]:
        """Like `keep_on_host`, for a block."""
        added = set(parts) if self._offloads_for_engines else set()
        return self._holding_on_host(self._wanted_on_host | added)

    def on_device(self, *parts: Part) -> AbstractContextManager[None]:
        """Hold these on the device meanwhile, or both. Around several calls, it saves the trips between them."""
        return self._holding_on_host(self._wanted_on_host - set(parts or PARTS))

    @contextmanager
    def profiled(self, folder: Folder) -> Iterator[None]:
        """Write each rank's trace of this block, for Perfetto or chrome://tracing."""
        path = Path(folder).absolute()
        self.workers.call(lambda worker: worker.start_profile())
        yield
        self.workers.call(lambda worker: worker.finish_profile(path), may_stall=True)

    @property
    def _offloads_for_engines(self) -> bool:
        return self.recipe.generation.offload and self.recipe.generation.is_colocated

    @contextmanager
    def _holding_on_host(self, parts: set[Part]) -> Iterator[None]:
        before = self._wanted_on_host
        self._wanted_on_host = parts
        try:
            self._move()
            yield
        finally:
            self._wanted_on_host = before
        self._move()  # not after an error, when the workers may be dead or stuck. The next call moves them.

    def _move(self) -> None:
        parts = self._wanted_on_host
        if parts != self._on_host:
            self.workers.call(lambda worker: worker.offload(*parts))
            self._on_host = parts

    def _run_loss(self, batch: Batch, loss: Loss | CriticLoss, scoring: ScoringOptions, step: bool) -> dict[str, float]:
        tokens = batch.response_tokens
        if "loss_weights" not in batch:
            batch = batch.with_token_fields(loss_weights=torch.ones(tokens) / tokens)
        with self.on_device():
            answers = self._dispatcher.run(batch, lambda worker, batches: worker.update(batches, loss, scoring, step))

        sums: dict[str, float] = defaultdict(float)
        for result in answers.of_shards:
            for name, value in result.sums.items():
                sums[name] += value
        totals = {name: sums.pop(name, 0.0) for name in ("loss", "computed_tokens", "flops")}
        totals["scored_samples"] = len(batch)
        means = {name: total / tokens for name, total in sums.items()}  # the loss's own metrics
        return totals | means | answers.of_all_ranks[0].metrics
