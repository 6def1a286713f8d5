"""What each device and host holds in each phase of a step."""

import logging
import statistics
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.resolve.memory.built import architecture_of
from nemo_rl_mg.resolve.memory.engine import EngineMemory
from nemo_rl_mg.resolve.memory.hosts import PROCESS_BYTES, host_phases
from nemo_rl_mg.resolve.memory.model import ModelMemory
from nemo_rl_mg.resolve.memory.phases import STATE, Phases, rank_phases
from nemo_rl_mg.resolve.memory.state import GIB, context_bytes
from nemo_rl_mg.resolve.memory.step import Step
from nemo_rl_mg.resolve.memory.sync import busiest_link_bytes
from nemo_rl_mg.resolve.recipe import resolve_roles

log = logging.getLogger(__name__)

WARNING_WAIT_SECONDS = 2  # enough for a model that has been planned before


@dataclass(frozen=True)
class Plan:
    recipe: ResolvedRecipe
    parameters: int
    devices: list[Phases]
    hosts: list[Phases]  # also in the phase "save"
    sequences: int  # of the greatest length, that an engine's cache has room for
    sequence_tokens: int
    checkpoint_bytes: int
    estimated_modules: list[str]  # the classes of those whose activations and caches are not known

    @cached_property
    def sync_link_bytes(self) -> int:
        """On the busiest link, in one weight sync. It takes a while, and a search for layouts does not need it."""
        return busiest_link_bytes(self.recipe)

    @property
    def exact(self) -> tuple[str, ...]:
        """The parts that are no estimates."""
        return () if self.recipe.parallel.fully_sharded else STATE

    @property
    def peak(self) -> int:
        return _peak(self.devices)

    @property
    def host_peak(self) -> int:
        return _peak(self.hosts)

    @property
    def fits_devices(self) -> bool:
        return self.sequences > 0 and self.peak <= self.recipe.cluster.device_memory_gib * GIB

    @property
    def fits_hosts(self) -> bool:
        return self.host_peak <= self.recipe.cluster.host_memory_gib * GIB

    @property
    def fits(self) -> bool:
        return self.fits_devices and self.fits_hosts

    def verdict(self) -> str:
        """If it does not fit, only what does not."""
        cluster = self.recipe.cluster
        device_limit = f"cluster.device_memory_gib, {cluster.device_memory_gib:g}"
        if self.sequences:
            device = f"a device needs {self.peak / GIB:.1f} GiB of {device_limit}"
        else:
            device = f"the engine has no room for {self.sequence_tokens:,} tokens in its share of {device_limit}"
        host = f"a host needs {self.host_peak / GIB:.1f} GiB of cluster.host_memory_gib, {cluster.host_memory_gib:g}"
        if self.fits:
            return f"It fits: {device}, and {host}."
        reasons = [reason for reason, fits in ((device, self.fits_devices), (host, self.fits_hosts)) if not fits]
        return f"It does not fit: {', and '.join(reasons)}."


def make_plan(recipe: ResolvedRecipe) -> Plan:
    recipes = resolve_roles(recipe, here=False)
    models = {role: ModelMemory(own, is_trained=role != "teacher") for role, own in recipes.items()}
    ranks = {role: model.ranks() for role, model in models.items()}
    engine = EngineMemory(recipe)
    engine_phases = [engine.phases(stage) for stage in engine.stages]
    is_colocated = recipe.generates and recipe.generation.is_colocated
    sender_buckets = 2 * max(engine.bucket_bytes(stage) for stage in engine.stages)

    devices = []
    on_hosts = []
    for rank in range(recipe.trainer_ranks):
        held = {role: ranks[role][rank] for role in recipe.roles}
        device, on_host = rank_phases(recipe, held, is_colocated)
        for phase, parts in device.items():
            parts["overhead"] += context_bytes(recipe) * len(models)  # each model has a process of its own
            if is_colocated:
                own_engine = engine_phases[engine.stage_of(rank)]
                parts.update(own_engine.get(phase, own_engine["asleep"]))
            if phase == "sync":
                parts["buckets"] += sender_buckets
        devices.append(device)
        on_hosts.append(on_host)
    for rank in range(recipe.generation.dedicated_devices):
        devices.append(engine_phases[engine.stage_of(rank)])

    estimated_modules = {name for own in recipes.values() for name in architecture_of(own).estimated_modules}
    return Plan(
        recipe,
        parameters=architecture_of(recipe).parameters(),
        devices=devices,
        hosts=host_phases(recipe, on_hosts, devices),
        sequences=engine.sequences,
        sequence_tokens=Step(recipe).longest_sequence,
        checkpoint_bytes=sum(model.checkpoint_bytes() for model in models.values()),
        estimated_modules=sorted(estimated_modules),
    )


def could_fit(recipe: ResolvedRecipe) -> bool:
    """False if even the mean rank of the policy is too large. A plan visits every rank, and takes far longer."""
    cluster = recipe.cluster
    is_colocated = recipe.generates and recipe.generation.is_colocated
    means = ModelMemory(recipe).mean_ranks()
    devices, on_hosts = zip(*(rank_phases(recipe, {"policy": held}, is_colocated) for held in means), strict=True)
    device_bytes = _peak(devices) + context_bytes(recipe)
    rank_bytes = statistics.mean(phases["save"].total() for phases in on_hosts) + PROCESS_BYTES[cluster.device]
    host_bytes = rank_bytes * recipe.trainer_ranks / cluster.nodes
    return device_bytes <= cluster.device_memory_gib * GIB and host_bytes <= cluster.host_memory_gib * GIB


def warn_unless_it_fits(recipe: ResolvedRecipe) -> None:
    if recipe.cluster.device != "cuda":
        return
    try:
        plan = make_plan(recipe)
    except (InputError, RunError) as error:  # a model that can't be planned may still train
        log.info("Whether the run fits its memory is not known: %s", error)
        return
    if not plan.fits:
        log.warning("%s `nemo-rl-mg plan` says what would.", plan.verdict())


def warn_meanwhile_unless_it_fits(recipe: ResolvedRecipe) -> None:
    """A model's first plan waits for Megatron to be imported, and the run's workers can start in that time."""
    thread = threading.Thread(target=warn_unless_it_fits, args=(recipe,), name="plan", daemon=True)
    thread.start()
    thread.join(WARNING_WAIT_SECONDS)


def _peak(places: Iterable[Phases]) -> int:
    return max(parts.total() for phases in places for parts in phases.values())
