"""What each device and host holds in each phase of a step."""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.resolve.memory.model import ModelMemory
from nemo_rl_mg.resolve.memory.state import Parts
from nemo_rl_mg.resolve.recipe import resolve_roles

GIB = 2**30
PHASES = ("generate", "sync", "train")
STATE = ("weights", "gradients", "optimizer")
CONTEXT_BYTES = 2 * GIB  # CUDA's and NCCL's own, in each process on a GPU
ENGINE_WORKSPACE_BYTES = 4 * GIB  # vLLM's activations and graphs

Phases = dict[str, Parts]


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
        return f"It {'fits' if self.fits else 'does not fit'}: a device needs {self.peak / GIB:.1f} GiB of {limit}."


def make_plan(recipe: ResolvedRecipe) -> Plan:
    """The recipe must be resolved."""
    models = {role: ModelMemory(own, role != "teacher") for role, own in resolve_roles(recipe, here=False).items()}
    model, shares = models["policy"], recipe.generates and not recipe.generation.dedicated_devices
    context = Parts(overhead=CONTEXT_BYTES * (recipe.cluster.device == "cuda"))
    buckets = Parts(buckets=2 * max(int(recipe.generation.bucket_mib * 2**20), model.largest_tensor))
    weights, cache, sequences = _engine(recipe, model)
    engine = {"generate": weights + cache + context, "sync": weights + context, "train": context, "load": context}
    if recipe.cluster.device == "cpu" or recipe.generation.backend != "vllm":  # it frees nothing when it sleeps
        engine["train"] = weights + context

    devices: list[Phases] = [defaultdict(Parts) for _ in range(recipe.trainer_ranks)]
    hosts: list[Phases] = [defaultdict(Parts) for _ in range(recipe.trainer_ranks)]
    ranks = {role: list(memory.ranks()) for role, memory in models.items()}
    offloads = bool(recipe.generation.offload)
    for index, (device, host) in enumerate(zip(devices, hosts, strict=True)):
        on_device, on_host = _trainer(ranks["policy"][index], offloads=offloads and shares)
        for role in recipe.roles[1:]:
            _add_other_model(on_device, on_host, role, ranks[role][index], offloads)
        for place, phases in ((device, on_device), (host, on_host)):
            for phase, parts in phases.items():
                if recipe.generates or phase not in ("generate", "sync"):
                    place[phase] += parts
    for device in devices:
        for phase, parts in device.items():
            parts.update(overhead=context["overhead"] * len(models))
            parts.update(engine.get(phase, engine["train"]) if shares else {})
            parts.update(buckets + Parts(workspace=2 * model.largest_tensor) if phase == "sync" else {})
    dedicated = dict.fromkeys(PHASES, engine["generate"]) | {"sync": engine["generate"] + buckets}
    devices += [dedicated] * recipe.generation.dedicated_devices

    size = recipe.cluster.devices_per_node
    nodes = [hosts[start : start + size] for start in range(0, recipe.devices, size)]
    hosts = [{phase: sum((one[phase] for one in node), Parts()) for phase in hosts[0]} for node in nodes]
    return Plan(recipe, model.parameters, devices, hosts, sequences, model.longest_sequence)


def warn_unless_it_fits(recipe: ResolvedRecipe) -> None:
    with suppress(InputError):  # a config that can't be planned may still train
        if recipe.cluster.device == "cuda" and not (plan := make_plan(recipe)).fits:
            logging.getLogger(__name__).warning("%s `nemo-rl-mg plan` says what would.", plan.verdict())


def _engine(recipe: ResolvedRecipe, model: ModelMemory) -> tuple[Parts, Parts, int]:
    """Its weights, its cache, and the sequences in that. On a GPU, vLLM fills its share with cache."""
    weights, one = Parts(engine_weights=model.engine_weights()), model.engine_cache()
    groups = -(-recipe.train.prompts_per_step * recipe.generation.tensor_parallel // recipe.generator_devices)
    sequences, workspace = groups * recipe.generation.samples_per_prompt, 0
    if recipe.generates and recipe.cluster.device == "cuda" and recipe.generation.backend == "vllm":
        workspace = ENGINE_WORKSPACE_BYTES
        room = recipe.generation.memory_share * recipe.cluster.device_memory_gib * GIB - weights.total() - workspace
        sequences = max(0, int(room // one.total()))
    return weights, Parts({name: size * sequences for name, size in one.items()} | {"workspace": workspace}), sequences


def _trainer(rank: Parts, offloads: bool) -> tuple[Phases, Phases]:
    """On its device, and on its host."""

    def only(*names: str) -> Parts:
        return Parts({name: rank[name] for name in names})

    state, resting = only(*STATE), only("reference") + Parts(optimizer=rank["optimizer_on_host"])
    if offloads:
        resting += only("weights", "optimizer")  # their pinned buffers are kept
    device = {"generate": state, "sync": state, "train": state + only("activations", "workspace")}
    host = dict.fromkeys(PHASES, resting) | {"train": resting + Parts(gradients=rank["optimizer_on_host"] // 3)}
    if offloads:
        device["generate"], device["sync"] = Parts(), only("weights")
    if rank["whole_weights"]:  # they are read before they are sharded
        device = {"load": Parts(weights=rank["whole_weights"])} | device
    # Each rank gathers the optimizer's state, and a copy of its share waits to be written.
    copy = rank["optimizer"] + rank["optimizer_on_host"] + rank["weights"] * bool(rank["gathered"])
    return device, host | {"save": resting + Parts(checkpoint=rank["gathered"] + copy)}


def _add_other_model(device: Phases, host: Phases, role: str, rank: Parts, offloads: bool) -> None:
    """A critic or a teacher. If it is offloaded, it is on the device only in a phase of its own."""
    own_device, own_host = _trainer(rank, offloads)
    for phase, parts in own_host.items():
        host[phase] = host[phase] + Parts({role: parts.total()})
    if offloads:
        policy = Parts({name: device["train"][name] for name in STATE})
        device[role] = policy + Parts({role: max(parts.total() for parts in own_device.values())})
    else:
        for phase, parts in own_device.items():
            device[phase] = device.get(phase, Parts()) + Parts({role: parts.total()})
