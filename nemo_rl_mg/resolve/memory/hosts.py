"""What each host holds: what its trainer ranks keep there, its processes, and its part of Ray's object store."""

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.phases import Phases
from nemo_rl_mg.resolve.memory.state import GIB, Parts
from nemo_rl_mg.resolve.memory.step import Step

PROCESS_BYTES = {"cuda": 4 * GIB, "cpu": GIB}  # a worker's Python, libraries and staging buffers
EXPERTS_IN_A_BYTE = 256  # a route takes two bytes if there are more
KEPT_ID_BYTES = 4
KEPT_MARGIN = 32  # the ids that an engine records beyond the top-k, for ties
TEACHER_ENTRY_BYTES = 8  # an id and its log-prob


def host_phases(recipe: ResolvedRecipe, ranks: list[Phases], devices: list[Phases]) -> list[Phases]:
    """From what each trainer rank keeps on its host, and what each device holds."""
    object_store = _ObjectStore(recipe)
    per_node = recipe.cluster.devices_per_node
    first_generator = recipe.devices - recipe.generator_devices if recipe.generates else recipe.devices
    hosts = []
    for first in range(0, recipe.devices, per_node):
        end = first + per_node
        trainers = range(first, min(end, recipe.trainer_ranks))
        generators = range(max(first, first_generator), end)
        processes = len(trainers) * len(recipe.roles) + len(generators)

        host: Phases = {}
        for phase in ranks[0]:
            parts = Parts()
            for rank in trainers:
                parts.update(ranks[rank][phase])
            if phase != "sync":
                parts["object_store"] = object_store.generated_on(generators)
            if phase in ("train", "save"):
                parts["object_store"] += object_store.trained_on(trainers)
            if recipe.cluster.device == "cpu":  # a device is a process, and its memory is the host's
                parts["devices"] = sum(device.get(phase, device["train"]).total() for device in devices[first:end])
            parts["overhead"] = processes * PROCESS_BYTES[recipe.cluster.device]
            host[phase] = +parts
        hosts.append(host)
    return hosts


class _ObjectStore:
    """A step's routes, kept sets and teacher's log-probs wait where they were made, and are copied where they train."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        generation = recipe.generation
        model = architecture_of(recipe)
        step = Step(recipe)
        response_tokens = step.samples * min(generation.max_new_tokens, step.longest_sequence)

        self._generated_bytes = 0
        if generation.replay_routes:
            routes = step.samples * step.longest_sequence * len(model.layers) * model.experts_per_token
            self._generated_bytes += routes if shape_of(recipe).experts <= EXPERTS_IN_A_BYTE else 2 * routes
        if recipe.generates and generation.replay_kept_set:
            self._generated_bytes += response_tokens * ((generation.top_k or 0) + KEPT_MARGIN) * KEPT_ID_BYTES
        self._teacher_bytes = 0
        if "teacher" in recipe.roles:
            self._teacher_bytes = response_tokens * recipe.algorithm.distill_top_k * TEACHER_ENTRY_BYTES

    def generated_on(self, generators: range) -> int:
        steps = 1 + self._recipe.train.max_staleness  # the engines work so far ahead
        return steps * self._generated_bytes * len(generators) // self._recipe.generator_devices

    def trained_on(self, trainers: range) -> int:
        """A host has the samples of each data-parallel rank that one of its trainer ranks belongs to."""
        recipe = self._recipe
        ranks_per_shard = recipe.parallel.tensor * recipe.parallel.context  # they are neighbours
        shards = {rank // ranks_per_shard % recipe.data_parallel for rank in trainers}
        copied = (self._generated_bytes + self._teacher_bytes) * len(shards) // recipe.data_parallel
        made_by_the_teacher = self._teacher_bytes * len(trainers) // recipe.trainer_ranks
        return copied + made_by_the_teacher
