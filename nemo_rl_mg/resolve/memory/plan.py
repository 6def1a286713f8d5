"""What each device and host holds in each phase of a step."""

import logging
import math
from dataclasses import dataclass

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.memory.model import ModelMemory
from nemo_rl_mg.resolve.memory.phases import STATE, Phases, rank_phases
from nemo_rl_mg.resolve.memory.state import Parts
from nemo_rl_mg.resolve.recipe import resolve_roles

log = logging.getLogger(__name__)

GIB = 2**30
CONTEXT_BYTES = 2 * GIB  # CUDA's and NCCL's own, in each process on a GPU
ENGINE_WORKSPACE_BYTES = 4 * GIB  # vLLM's activations and graphs


@dataclass(frozen=True)
class Plan:
    recipe: ResolvedRecipe
    parameters: int
    devices: list[Phases]
    hosts: list[Phases]  # also in the phase "save"
    sequences: int  # of the greatest length, that an engine's cache has room for
    sequence_tokens: int

    @property
    def exact(self) -> tuple[str, ...]:
        """The parts that are no estimates."""
        return () if self.recipe.parallel.fully_sharded else STATE

    @property
    def peak(self) -> int:
        return max(parts.total() for device in self.devices for parts in device.values())

    @property
    def fits(self) -> bool:
        return self.sequences > 0 and self.peak <= self.recipe.cluster.device_memory_gib * GIB

    def verdict(self) -> str:
        limit = f"cluster.device_memory_gib, {self.recipe.cluster.device_memory_gib:g}"
        if not self.sequences:
            return (
                f"It does not fit: the engine has no room for {self.sequence_tokens:,} tokens in its share of {limit}."
            )
        outcome = "fits" if self.fits else "does not fit"
        return f"It {outcome}: a device needs {self.peak / GIB:.1f} GiB of {limit}."


@dataclass(frozen=True)
class _EngineMemory:
    """On one of an engine's devices."""

    generating: Parts
    syncing: Parts
    sleeping: Parts
    without_weights: Parts
    sequences: int  # that its cache has room for

    def colocated_during(self, phase: str) -> Parts:
        by_phase = {"generate": self.generating, "sync": self.syncing, "load": self.without_weights}
        return by_phase.get(phase, self.sleeping)


def make_plan(recipe: ResolvedRecipe) -> Plan:
    recipes = resolve_roles(recipe, here=False)
    models = {role: ModelMemory(own, is_trained=role != "teacher") for role, own in recipes.items()}
    ranks = {role: model.ranks() for role, model in models.items()}
    policy = models["policy"]
    engine = _engine_memory(recipe, policy)
    is_colocated = recipe.generates and not recipe.generation.dedicated_devices
    bucket_bytes = max(int(recipe.generation.bucket_mib * 2**20), policy.largest_tensor)
    buckets = Parts(buckets=2 * bucket_bytes)

    devices = []
    on_hosts = []
    for rank in range(recipe.trainer_ranks):
        held = {role: ranks[role][rank] for role in recipe.roles}
        device, on_host = rank_phases(recipe, held, is_colocated)
        for phase, parts in device.items():
            parts["overhead"] += _context_bytes(recipe) * len(models)  # each model has a process of its own
            if is_colocated:
                parts.update(engine.colocated_during(phase))
            if phase == "sync":
                parts.update(buckets + Parts(workspace=2 * policy.largest_tensor))
        devices.append(device)
        on_hosts.append(on_host)

    dedicated = {"generate": engine.generating, "sync": engine.generating + buckets, "train": engine.generating}
    devices += [dedicated] * recipe.generation.dedicated_devices
    hosts = _sum_by_node(recipe, on_hosts)
    return Plan(recipe, policy.parameters, devices, hosts, engine.sequences, policy.longest_sequence)


def warn_unless_it_fits(recipe: ResolvedRecipe) -> None:
    if recipe.cluster.device != "cuda":
        return
    try:
        plan = make_plan(recipe)
    except InputError:
        return  # a config that can't be planned may still train
    if not plan.fits:
        log.warning("%s `nemo-rl-mg plan` says what would.", plan.verdict())


def _context_bytes(recipe: ResolvedRecipe) -> int:
    return CONTEXT_BYTES if recipe.cluster.device == "cuda" else 0


def _engine_memory(recipe: ResolvedRecipe, model: ModelMemory) -> _EngineMemory:
    generation = recipe.generation
    context = Parts(overhead=_context_bytes(recipe))
    weights = Parts(engine_weights=model.engine_weights())
    one_sequence = model.engine_cache()
    is_vllm_on_gpu = recipe.cluster.device == "cuda" and generation.backend == "vllm"

    if recipe.generates and is_vllm_on_gpu:  # it fills its share with cache
        workspace = ENGINE_WORKSPACE_BYTES
        share = generation.memory_share * recipe.cluster.device_memory_gib * GIB
        room = share - weights.total() - workspace
        sequences = max(0, int(room // one_sequence.total()))
    else:  # it holds its part of a step's samples
        workspace = 0
        prompts = math.ceil(recipe.train.prompts_per_step * generation.tensor_parallel / recipe.generator_devices)
        sequences = prompts * generation.samples_per_prompt

    cache = Parts({name: size * sequences for name, size in one_sequence.items()})
    return _EngineMemory(
        generating=weights + cache + Parts(workspace=workspace) + context,
        syncing=weights + context,
        sleeping=context if is_vllm_on_gpu else weights + context,  # the others keep their weights when they sleep
        without_weights=context,
        sequences=sequences,
    )


def _sum_by_node(recipe: ResolvedRecipe, ranks: list[Phases]) -> list[Phases]:
    """From what each trainer rank keeps on its host. A node that only generates has none of them."""
    per_node = recipe.cluster.devices_per_node
    nodes = []
    for first_rank in range(0, recipe.devices, per_node):
        node = {phase: Parts() for phase in ranks[0]}
        for rank in ranks[first_rank : first_rank + per_node]:
            for phase in node:
                node[phase] += rank[phase]
        nodes.append(node)
    return nodes
