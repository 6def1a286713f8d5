"""What makes a layout unreasonable to run, though it is valid. Each objection is a sentence for the user.

The limits are rules of thumb. None has been measured here.
"""

import math
from collections.abc import Iterator

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.engine import EngineMemory
from nemo_rl_mg.resolve.memory.model import layers_on_pipeline_ranks
from nemo_rl_mg.resolve.memory.step import Step

MOST_PIPELINE_IDLE_SHARE = 0.2
LEAST_LAYERS_PER_PIPELINE_RANK = 2  # with fewer, the output layer alone makes the last rank much the slowest
LARGE_EXPERT_PARAMETERS = 10**9
MOST_EXPERT_RANKS = 64  # every MoE layer has two all-to-all exchanges between them
# An engine's cache is large enough with either of these, or with room for all the samples that it decodes in a step.
ENOUGH_SEQUENCES = 32
ENOUGH_CACHED_TOKENS = 2**19


def trainer_objections(recipe: ResolvedRecipe) -> Iterator[str]:
    samples = Step(recipe).samples_per_update
    if recipe.data_parallel > samples:
        yield f"The trainer has {recipe.data_parallel} data-parallel ranks for the {samples} samples of an update."
    if recipe.parallel.pipeline > 1:
        yield from _pipeline_objections(recipe)
    yield from _expert_objections(recipe)


def engine_objections(recipe: ResolvedRecipe) -> Iterator[str]:
    if not recipe.generates:
        return
    generation = recipe.generation
    step = Step(recipe)
    sequences = EngineMemory(recipe).sequences
    enough = min(ENOUGH_SEQUENCES, math.ceil(ENOUGH_CACHED_TOKENS / step.longest_sequence), step.samples_per_engine())
    if sequences < enough:
        yield f"An engine has room for {sequences} of the {step.samples_per_engine()} sequences that it decodes."

    experts = shape_of(recipe).experts
    expert_ranks = generation.tensor_parallel * generation.data_parallel
    if generation.expert_parallel and experts % expert_ranks:
        yield f"An engine's {expert_ranks} ranks can't share {experts} experts evenly."
    if not generation.expert_parallel and expert_ranks > recipe.cluster.devices_per_node:
        yield "An engine splits each expert's matrices between nodes, without generation.expert_parallel."


def _pipeline_objections(recipe: ResolvedRecipe) -> Iterator[str]:
    parallel = recipe.parallel
    layers = architecture_of(recipe).layers
    mean_layers = len(layers) / parallel.pipeline
    if mean_layers < LEAST_LAYERS_PER_PIPELINE_RANK:
        yield f"The pipeline has {parallel.pipeline} ranks for only {len(layers)} layers."

    # A rank waits while the pipeline fills and drains, and for the rank with the most layers. With 4 even stages and
    # 12 micro-batches, it works in 12 of 15 turns. Virtual stages shorten the turns in which it waits.
    microbatches = Step(recipe).microbatches().per_update
    turns = microbatches + (parallel.pipeline - 1) / parallel.virtual_pipeline
    most_layers = max(sum(map(len, stages)) for stages in layers_on_pipeline_ranks(parallel, layers))
    idle_share = 1 - (microbatches / turns) * (mean_layers / most_layers)
    if idle_share > MOST_PIPELINE_IDLE_SHARE:
        yield (
            f"The pipeline is idle {idle_share:.0%} of the time, with {microbatches} micro-batches "
            f"and up to {most_layers} layers on each of {parallel.pipeline} ranks."
        )


def _expert_objections(recipe: ResolvedRecipe) -> Iterator[str]:
    parallel = recipe.parallel
    is_large = architecture_of(recipe).parameters("expert") >= LARGE_EXPERT_PARAMETERS
    could_share_experts = math.gcd(shape_of(recipe).experts, recipe.trainer_ranks // parallel.pipeline) > 1
    if is_large and could_share_experts and parallel.expert == 1:
        yield "Without parallel.expert, each trainer rank runs every expert, on a few tokens each."
    if parallel.expert > MOST_EXPERT_RANKS:
        yield f"Every MoE layer exchanges tokens between {parallel.expert} trainer ranks."
    if parallel.expert_tensor > recipe.cluster.devices_per_node:
        yield "parallel.expert_tensor splits each expert's matrices between nodes."
