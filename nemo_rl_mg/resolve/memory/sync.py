"""The bytes that a weight sync puts on its busiest link: what one device sends, or what it receives.

Trainer ranks send one replica's weights, each rank as much as the others of its stage. Each engine rank passes what it
gets on to the same rank of the next replica. If they are colocated, the trainer rank on its device does that for it.
"""

from collections import Counter

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.resolve.memory.architecture import architecture_of
from nemo_rl_mg.resolve.memory.engine import EngineMemory
from nemo_rl_mg.resolve.memory.model import layers_on_pipeline_ranks


def busiest_link_bytes(recipe: ResolvedRecipe, engine: EngineMemory) -> int:
    if not recipe.generates or recipe.devices == 1:
        return 0
    received = max(engine.received_bytes(stage) for stage in engine.stages)
    sent = _most_sent_by_a_trainer_rank(recipe, engine)
    has_several_replicas = recipe.generator_devices > recipe.generation.replica_devices
    if recipe.generation.is_colocated and has_several_replicas:
        return sent + received  # one device sends its own share, and passes on its engine's
    return max(sent, received)


def _most_sent_by_a_trainer_rank(recipe: ResolvedRecipe, engine: EngineMemory) -> int:
    model = architecture_of(recipe.model.name)
    # For each of the trainer's pipeline ranks, what one engine rank gets of its weights.
    stage_bytes = []
    for stages in layers_on_pipeline_ranks(recipe.parallel, model.layers):
        stage_bytes.append(sum(engine.sent_bytes(layer.weight_counts) for layers in stages for layer in layers))
    embedding_bytes = engine.embedding_copies() * engine.sent_bytes(Counter([model.embedding]))
    output_layer_bytes = 0 if model.is_tied else embedding_bytes // 2
    stage_bytes[0] += embedding_bytes - output_layer_bytes
    stage_bytes[-1] += output_layer_bytes + engine.sent_bytes(Counter([model.final_norm]))

    receivers = recipe.generation.tensor_parallel * recipe.generation.data_parallel
    senders = recipe.trainer_ranks // recipe.parallel.pipeline
    return max(stage_bytes) * receivers // senders
