"""Where the trainer and the generator part: one sequence through both, and through `transformers` to judge."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from nemo_rl_mg.commands.rehearse import oracle
from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.models.layer_outputs import hugging_face_layers, recording
from nemo_rl_mg.policy.handle import Policy
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.trainer.checkpoints import Checkpoints
from nemo_rl_mg.weight_sync.manager import engines_beside

Streams = dict[int, Tensor]  # [tokens, H] after the embedding, which is 0, and after each layer

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.04}  # of a token's residual stream, relative to its length

# What a layer holds, by a word in the names of its classes in `transformers`.
KINDS = {
    "Embedding": "the embedding",
    "Mamba": "Mamba",
    "DeltaNet": "a delta net",
    "Attention": "attention",
    "Experts": "experts",
    "MLP": "an MLP",
}
CAUSES = {
    ("trainer", "the embedding"): "the import or the export of the weights",
    (
        "trainer",
        "attention",
    ): "its attention kernel or RoPE (try train.share_prompts=false, or another model.layer_spec)",
    ("trainer", "experts"): "its router or grouped product (try another model.router_dtype or model.layer_spec)",
    ("generator", "the embedding"): "a weight sync that was lost or garbled",
    ("generator", "attention"): "its attention kernel or RoPE (try another generation.vllm.attention_backend)",
    ("generator", "experts"): "its expert kernel, which may repack weights (try generation.vllm.moe_backend=triton)",
}
OTHER_CAUSES = {
    "trainer": "its kernels for that layer (try another model.layer_spec)",
    "generator": "that layer's weights as they were synced, or its kernels or the precision of its state",
}
NOWHERE = (
    "Every layer agrees, on a prompt and without CUDA graphs. The likely cause is in the output layer, in sampling, "
    "or in decoding (try model.float32_head=true, or generation.vllm.enforce_eager=true)."
)


def explain(small: Recipe, step: int) -> str:
    """With the weights after this step, which is the run's last, on its longest sample."""
    recipe = resolve(small)
    run = Path(small.output.dir)
    tokens = _longest_sample(run / f"rollouts/step_{step:06}.jsonl")
    trainer, generator = _streams(recipe, Checkpoints(run).folder(step) / "policy", tokens)
    model = oracle.load(run / "hf")
    layers = hugging_face_layers(model)
    with torch.no_grad(), recording(layers) as judge:
        model.base_model(tokens[None], use_cache=False)

    for number, layer in layers.items():
        apart = _distance(trainer[number], generator[number])
        if apart < TOLERANCE[recipe.model.dtype]:
            continue
        is_trainer_off = _distance(trainer[number], judge[number]) > _distance(generator[number], judge[number])
        side = "trainer" if is_trainer_off else "generator"
        kinds = _kinds(layer)
        place = f"layer {number} of {len(layers) - 1} ({' and '.join(kinds)})" if number else kinds[0]
        return (
            f"They first part at {place}, by {apart:.1%}. The {side} is further from transformers, "
            f"so the likely cause is {_cause(recipe, side, kinds)}."
        )
    return NOWHERE


def _longest_sample(rollouts: Path) -> Tensor:
    """Without its last token, which no model computed."""
    rows = [json.loads(line) for line in rollouts.read_text().splitlines()]
    sequences = [row["prompt_ids"] + row["response_ids"][:-1] for row in rows]
    return torch.tensor(max(sequences, key=len))


def _streams(recipe: ResolvedRecipe, checkpoint: Path, tokens: Tensor) -> tuple[Streams, Streams]:
    """The trainer's and the generator's, in new processes."""
    if recipe.generation.backend == "vllm":  # a compiled model calls no hooks
        recipe = recipe.replace(
            generation=recipe.generation.replace(vllm=recipe.generation.vllm | {"enforce_eager": True})
        )
    prompt = tokens.numpy()
    with Cluster(recipe) as cluster, Policy(recipe, cluster=cluster) as policy:
        policy.load(checkpoint)
        trainer = policy.layer_outputs(tokens)
        with engines_beside(policy, stop_ids=set()) as weight_sync:
            weight_sync.send_weights(version=0)
            weight_sync.engines.pause()  # its own loop must not step the engine meanwhile
            first_replica = weight_sync.engines.replicas[0]
            of_each_rank = first_replica.workers.call(lambda worker: worker.layer_outputs(prompt))
    generation = recipe.generation
    stages = of_each_rank[: generation.devices_per_dp_rank : generation.tensor_parallel]  # each has its own layers
    return trainer, {number: stream for stage in stages for number, stream in stage.items()}


def _distance(one: Tensor, other: Tensor) -> float:
    """The median token's, since rounding sends a few tokens to other experts."""
    distances = (one - other).norm(dim=1) / other.norm(dim=1).clamp(min=1e-12)
    return distances.nan_to_num(torch.inf).median().item()


def _kinds(layer: nn.Module) -> list[str]:
    classes = " ".join(type(module).__name__ for module in layer.modules())
    return [kind for word, kind in KINDS.items() if word in classes]


def _cause(recipe: Recipe, side: str, kinds: list[str]) -> str:
    """The recipe's own options for that side come first."""
    if side == "trainer":
        options = [f"model.megatron.{name}" for name in recipe.model.megatron]
    else:
        options = [f"generation.vllm.{name}" for name in recipe.generation.vllm]
    causes = [CAUSES[side, kind] for kind in kinds if (side, kind) in CAUSES] or [OTHER_CAUSES[side]]
    return ", or else ".join(options + causes)
