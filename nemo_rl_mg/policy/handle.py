"""The policy as one object, whatever its ranks."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from nemo_rl_mg import files
from nemo_rl_mg.batch import Batch
from nemo_rl_mg.config import RecipeSource, ResolvedRecipe, Role, load_recipe
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import wait
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.kernels import Scores
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import shape_of
from nemo_rl_mg.policy import launch, manifest, microbatch
from nemo_rl_mg.policy.messages import NO_FILTER, Loss, Shard
from nemo_rl_mg.resolve.recipe import resolve

Folder = str | os.PathLike[str]

PARTS = ("weights", "optimizer")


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
        self.recipe = (
            recipe if cluster and isinstance(recipe, ResolvedRecipe) else resolve(load_recipe(recipe, overrides))
        )
        self.shape = shape_of(self.recipe)
        self._on_host: set[str] = set()
        # A critic or a teacher is on the device only while it works.
        self._wanted_on_host = set(PARTS) if role != "policy" and self.recipe.generation.offload else set()
        with ExitStack() as exits:
            if cluster is None:
                hub.fetch(self.recipe.model.name)
                cluster = exits.enter_context(Cluster(self.recipe))
            self.workers = cluster.trainers(role)
            ranks = [(self.recipe, role, cluster.store, rank) for rank in range(len(self.workers))]
            wait(self.workers.submit("start", launch.start_worker, ranks))
            exits.callback(self.workers.kill)
            self._shards: list[Shard] = self.workers.call("shard")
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
        options: Mapping[str, Any] = NO_FILTER if reference or unfiltered else {}
        return self.scores(batch, reference=reference, top_ids=None, **options).logprobs

    def scores(self, batch: Batch, *, reference: bool = False, **options: Any) -> Scores:
        """Of each response token. `options` are those of `token_logprobs`, in the place of the recipe's."""
        if reference and not (self.recipe.algorithm.kl_coef or self.recipe.model.lora):
            raise InputError("The initial weights are kept only if algorithm.kl_coef is above 0.")
        with self.on_device("weights"):
            plan, results = self._dispatch("scores", batch, reference, options)
        pairs = zip(self._shards, results, strict=True)
        answers = {shard.dp_rank: result for shard, result in pairs if shard.returns_results}
        order = torch.cat([sequences for shard in answers for sequences in plan[shard]])

        def in_order(*parts: Tensor) -> Tensor:
            rows = torch.cat(parts).split(batch.response_lengths[order].tolist())
            return torch.cat([parts[0][:0], *(rows[place] for place in order.argsort().tolist())])

        first, *others = answers.values()
        return first.map(in_order, *others)

    def update(self, batch: Batch, loss: Loss, *, unfiltered: bool = False, entropy: bool = False) -> dict[str, float]:
        """One optimizer step on the mean of `loss(scores, microbatch)`, which gives a value for each response token.

        The loss sees whole sequences. It may also give a mapping of per-token metrics, whose means are returned with
        the rest. If the batch has the per-token field `loss_weights`, the weighted sum takes the place of the mean.
        `unfiltered` and `entropy` add those fields to the scores.
        """
        return self._apply(batch, loss, {"unfiltered": unfiltered, "entropy": entropy}, steps=True)

    def evaluate(
        self, batch: Batch, loss: Loss, *, unfiltered: bool = False, entropy: bool = False
    ) -> dict[str, float]:
        """The metrics of `update`, with no backward pass and no step."""
        return self._apply(batch, loss, {"unfiltered": unfiltered, "entropy": entropy}, steps=False)

    def layer_outputs(self, tokens: Tensor) -> dict[int, Tensor]:
        """The residual stream [tokens, H] of one sequence: under 0 after the embedding, and then after each layer."""
        batch = Batch.from_sequences([tokens], [tokens[:1]])  # a last token is never computed, so one is added
        with self.on_device("weights"):
            _, results = self._dispatch("layer_outputs", batch)
        streams = {number: torch.zeros(len(tokens), self.shape.hidden_size) for number in range(self.shape.layers + 1)}
        for result in results:
            for number, (positions, stream) in result.items():
                is_real = positions < len(tokens)
                streams[number][positions[is_real]] = stream[is_real]
        return streams

    def save(self, folder: Folder) -> None:
        """The weights and the optimizer's state, for `load` in any layout."""
        with files.new_folder(Path(folder).absolute()) as draft:
            self.start_save(draft)
            self.workers.call("finish_save")

    def start_save(self, folder: Path) -> None:
        """Returns once each rank has a copy of its share, which it then writes in the background."""
        with self.on_device():
            self.workers.call("start_save", folder)

    def load(self, folder: Folder) -> None:
        """What `save` wrote. If it is damaged, nothing changes."""
        folder, ranks = Path(folder).absolute(), len(self.workers)
        wait(self.workers.submit("run", manifest.verify, [(folder, rank, ranks) for rank in range(ranks)]))
        with self.on_device():
            self.workers.call("load", folder)

    def export(self, folder: Folder, *, replace: bool = False) -> None:
        """The weights as a Hugging Face folder, with the tokenizer."""
        with files.new_folder(Path(folder).absolute(), replace) as draft, self.on_device("weights"):
            self.workers.call("export", draft)

    def export_adapter(self, folder: Folder, *, replace: bool = False) -> None:
        """The LoRA adapters alone, as a folder that PEFT loads."""
        if not self.recipe.model.lora:
            raise InputError("There is no adapter without model.lora.")
        with files.new_folder(Path(folder).absolute(), replace) as draft, self.on_device("weights"):
            self.workers.call("export_adapter", draft)

    @contextmanager
    def offloaded(self, *parts: str) -> Iterator[None]:
        """Hold these on the host meanwhile, of "weights" and "optimizer", if `generation.offload` says so."""
        if not self.recipe.generation.offload or self.recipe.generation.dedicated_devices:
            yield
            return
        with self._holding_on_host({*self._wanted_on_host, *parts}):
            yield

    def on_device(self, *parts: str) -> AbstractContextManager[None]:
        """Hold these on the device meanwhile, or both. Around several calls, it saves the trips between them."""
        return self._holding_on_host(self._wanted_on_host - set(parts or PARTS))

    @contextmanager
    def profiled(self, folder: Folder) -> Iterator[None]:
        """Write each rank's trace of this block, for Perfetto or chrome://tracing."""
        self.workers.call("start_profile")
        yield
        self.workers.call("finish_profile", Path(folder).absolute())

    @contextmanager
    def _holding_on_host(self, parts: set[str]) -> Iterator[None]:
        before, self._wanted_on_host = self._wanted_on_host, parts
        try:
            self._move()
            yield
        finally:
            self._wanted_on_host = before
        self._move()  # not after an error, when the workers may be dead or stuck. The next call moves them.

    def _move(self) -> None:
        if self._on_host != self._wanted_on_host:
            self.workers.call("offload", *self._wanted_on_host)
            self._on_host = self._wanted_on_host

    def _apply(self, batch: Batch, loss: Loss, scoring: dict[str, bool], steps: bool) -> dict[str, float]:
        tokens = batch.response_tokens
        if "loss_weights" not in batch:
            batch = batch.with_token_fields(loss_weights=torch.ones(tokens) / tokens)
        with self.on_device():
            _, results = self._dispatch("update", batch, loss, scoring, steps)
        sums: Any = Counter()
        for result in results:
            sums.update(result.sums)
        totals = {name: sums.pop(name, 0.0) for name in ("loss", "computed_tokens", "flops")} | {
            "scored_samples": len(batch)
        }
        return totals | {name: total / tokens for name, total in sums.items()} | results[0].metrics

    def _dispatch(self, method: str, batch: Batch, *arguments: Any) -> tuple[list[list[Tensor]], list[Any]]:
        if len(batch) and not 0 <= batch.tokens.min() <= batch.tokens.max() < self.shape.vocab_size:
            raise InputError(f"The batch has token ids outside the model's 0 to {self.shape.vocab_size - 1}.")
        bins = microbatch.plan(batch, self.recipe, self.shape)
        plan = [[torch.tensor(bin_, dtype=torch.long) for bin_ in shard] for shard in bins]
        shards = [self.workers.share([batch.select(sequences) for sequences in shard]) for shard in plan]
        return plan, self.workers.call_each(method, [(shards[shard.dp_rank], *arguments) for shard in self._shards])
