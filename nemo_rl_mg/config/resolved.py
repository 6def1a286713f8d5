"""A recipe with no `auto` left in it. `resolve` makes one, and everything that runs takes one."""

from typing import Literal

from nemo_rl_mg.config.recipe import Recipe
from nemo_rl_mg.config.schema import Cluster, Generation, Model, Scoring, Train
from nemo_rl_mg.config.section import Count

Device = Literal["cuda", "cpu"]
LayerSpec = Literal["transformer_engine", "portable"]


class ResolvedModel(Model):
    dtype: Literal["float32", "bfloat16"]
    layer_spec: LayerSpec

    @property
    def uses_transformer_engine(self) -> bool:
        return self.layer_spec == "transformer_engine"


class ResolvedCluster(Cluster):
    device: Device


class ResolvedScoring(Scoring):
    workers: Count


class ResolvedGeneration(Generation):
    backend: Literal["vllm", "transformers"]
    replay_routes: bool
    replay_kept_set: bool
    offload: bool

    @property
    def bucket_bytes(self) -> int:
        return int(self.bucket_mib * 2**20)


class ResolvedTrain(Train):
    tokens_per_microbatch: Count
    packing: bool
    share_prompts: bool


class ResolvedRecipe(Recipe):
    model: ResolvedModel
    cluster: ResolvedCluster
    scoring: ResolvedScoring
    generation: ResolvedGeneration
    train: ResolvedTrain
