"""The memory of one model, on each rank that trains it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.models.layout import layers_per_stage
from nemo_rl_mg.resolve.memory import buffers
from nemo_rl_mg.resolve.memory.blocks import Block, Weight
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.state import Parts, State
from nemo_rl_mg.resolve.memory.step import Step

LOGITS_BYTES = 160 << 20  # the kernel's chunk
FLOAT32_HEAD_BYTES = 10  # of workspace for each value of the output layer, with model.float32_head
VOCABULARY_MULTIPLE = 8  # of the embedding's rows on each tensor-parallel rank

Layers = Sequence[Block]


def layers_on_pipeline_ranks[Layer](parallel: Parallel, layers: Sequence[Layer]) -> list[list[Sequence[Layer]]]:
    """For each pipeline rank, the layers of each of its virtual stages.

    Those are dealt out in turn: of 4 on 2 pipeline ranks, rank 0 has stages 0 and 2.
    """
    bounds = [0, *itertools.accumulate(layers_per_stage(parallel, len(layers)))]
    stages = [layers[start:end] for start, end in itertools.pairwise(bounds)]
    return [stages[rank :: parallel.pipeline] for rank in range(parallel.pipeline)]


class ModelMemory:
    def __init__(self, recipe: ResolvedRecipe, is_trained: bool = True) -> None:
        self._recipe = recipe
        self._is_trained = is_trained
        self._model = architecture_of(recipe)
        self._microbatches = Step(recipe).microbatches()
        self._state = State(recipe, is_trained)
        self._value_bytes = self._state.value_bytes

    def ranks(self) -> list[Parts]:
        """What each trainer rank holds."""
        parallel = self._recipe.parallel
        if parallel.fully_sharded:
            return [parts for parts in self.mean_ranks() for _ in range(self._state.ranks)]
        ranks: list[Parts] = []
        for pipeline_rank, stages in enumerate(layers_on_pipeline_ranks(parallel, self._model.layers)):
            totals = [self._activations(stages, pipeline_rank)] * self._state.ranks
            for turn, layers in enumerate(stages):
                stage = turn * parallel.pipeline + pipeline_rank
                weights = self._stage_weights(layers, stage)
                states = self._state.replicated(weights, is_first_stage=stage == 0, is_tied=self._model.is_tied)
                totals = [total + state for total, state in zip(totals, states, strict=True)]
            ranks += totals
        return ranks

    def mean_ranks(self) -> list[Parts]:
        """For each pipeline rank, the mean of its trainer ranks, without Megatron's padding."""
        parallel = self._recipe.parallel
        means = []
        for pipeline_rank, stages in enumerate(layers_on_pipeline_ranks(parallel, self._model.layers)):
            counts: Counter[Weight] = Counter()
            for turn, layers in enumerate(stages):
                before, after = self._around_layers(turn * parallel.pipeline + pipeline_rank)
                for block in (before, *layers, after):
                    counts.update(block.weight_counts)
            means.append(self._activations(stages, pipeline_rank) + self._state.mean(counts))
        return means

    def checkpoint_bytes(self) -> int:
        return self._state.checkpoint_bytes(self._model.weight_counts)

    def _stage_weights(self, layers: Layers, stage: int) -> list[Weight]:
        """The whole tensors of which a rank of this stage has a slice, in Megatron's order."""
        before, after = self._around_layers(stage)
        expert_ranks = self._recipe.parallel.expert
        return [weight for block in (before, *layers, after) for weight in block.weights_on_a_rank(expert_ranks)]

    def _around_layers(self, stage: int) -> tuple[Block, Block]:
        """What a stage has before its layers, and after them."""
        parallel = self._recipe.parallel
        stages = parallel.pipeline * parallel.virtual_pipeline
        embedding = self._model.embedding
        if parallel.tensor > 1:
            padded_rows = buffers.round_up(embedding.rows, VOCABULARY_MULTIPLE * parallel.tensor)
            embedding = replace(embedding, rows=padded_rows)
        before = Block((embedding,)) + self._model.first if stage == 0 else Block()
        after = Block()
        if stage == stages - 1:
            after = self._model.last
            if stages > 1 or not self._model.is_tied:  # a pipeline's last stage has its own copy of a tied embedding
                after += Block((embedding,))
            after += self._model.draft
        return before, after

    def _activations(self, stages: list[Layers], pipeline_rank: int) -> Parts:
        """Of the micro-batches that one pipeline rank has under way at once, in its virtual stages."""
        recipe = self._recipe
        parallel = recipe.parallel
        tokens, microbatches = self._microbatches
        in_flight = self._forward_passes_in_flight(pipeline_rank, len(stages), microbatches)
        # What a micro-batch takes on one rank, for each value that a token keeps.
        bytes_per_value = tokens * self._value_bytes / (parallel.tensor * parallel.context)

        layer_values = []
        for layer in itertools.chain.from_iterable(stages):
            # From the other context-parallel ranks.
            gathered_keys = (parallel.context - 1) * sum(keys.values for keys in layer.keys)
            layer_values.append(layer.activations + gathered_keys)
        if recipe.model.recompute_activations:
            saved_values = self._model.hidden_size * len(layer_values)  # only each layer's input
        else:
            saved_values = sum(layer_values)
        saved_bytes = saved_values * in_flight / len(stages) * bytes_per_value
        workspace_bytes = 2 * max(layer_values) * bytes_per_value

        if pipeline_rank == parallel.pipeline - 1:
            # The final norm's input, and its output gathered from the tensor-parallel ranks.
            saved_bytes += (1 + parallel.tensor) * self._model.hidden_size * bytes_per_value
            if recipe.model.train_mtp:  # that layer is never recomputed, and its output is gathered too
                draft_values = self._model.draft.activations + parallel.tensor * self._model.hidden_size
                saved_bytes += draft_values * bytes_per_value
                if parallel.pipeline > 1:  # it needs a copy of the first stage's embedding
                    workspace_bytes += self._model.embedding.size // parallel.tensor * self._value_bytes
            head_value_bytes = FLOAT32_HEAD_BYTES if recipe.model.float32_head else self._value_bytes
            workspace_bytes += self._model.embedding.size // parallel.tensor * head_value_bytes
            workspace_bytes += LOGITS_BYTES
        if parallel.fully_sharded:
            workspace_bytes += self._unsharded_bytes()
        return Parts(activations=round(saved_bytes) if self._is_trained else 0, workspace=round(workspace_bytes))

    def _forward_passes_in_flight(self, pipeline_rank: int, virtual_stages: int, microbatches: int) -> int:
        """Each is of one micro-batch through one virtual stage, and waits for its backward pass.

        In Megatron's 1F1B schedule, they are the passes of the warm-up and one more. So the ranks of a pipeline of 4
        have 4, 3, 2 and 1, and with 2 virtual stages 11, 9, 7 and 5.
        """
        pipeline = self._recipe.parallel.pipeline
        later_ranks = pipeline - 1 - pipeline_rank
        warmup = later_ranks if virtual_stages == 1 else 2 * later_ranks + (virtual_stages - 1) * pipeline
        return min(warmup + 1, microbatches * virtual_stages)

    def _unsharded_bytes(self) -> int:
        """FSDP gathers the embeddings, the layer at work and the next, with their gradients."""
        model = self._model
        largest_layer = max(self._state.gathered_bytes(layer.weight_counts) for layer in model.layers)
        return 2 * largest_layer + self._state.gathered_bytes({model.embedding: model.embeddings})
