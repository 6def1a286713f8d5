"""Starts the ranks of a model. Megatron can't be imported before `runtime.prepare`, and the driver never does."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.distributed.calls import wait
from nemo_rl_mg.distributed.cluster import Cluster
from nemo_rl_mg.distributed.workers import WorkerGroup, run_in, start_workers
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.peft_folder import write_adapter
from nemo_rl_mg.policy.process import prepare_process

if TYPE_CHECKING:
    from nemo_rl_mg.policy.worker import PolicyWorker


def begin_imports(cluster: Cluster, recipe: ResolvedRecipe, role: Role) -> None:
    """Returns at once. Importing Megatron takes long and needs no device memory, so engines can start meanwhile."""
    run_in(cluster.trainer_processes(role), lambda _: prepare_process(recipe))


def start_ranks(cluster: Cluster, recipe: ResolvedRecipe, role: Role) -> "WorkerGroup[PolicyWorker]":
    """Returns once each has imported its part of the model."""
    store = cluster.store
    processes = cluster.trainer_processes(role)
    workers = start_workers(processes, role, lambda rank: start_worker(recipe, role, store, rank))
    wait(workers.starting, may_stall=True)
    return workers


def start_worker(recipe: ResolvedRecipe, role: Role, address: groups.Address, rank: int) -> "PolicyWorker":
    prepare_process(recipe)
    from nemo_rl_mg.policy.worker import PolicyWorker

    groups.join_world(address, role, rank, recipe.trainer_ranks, recipe.cluster.device)
    return PolicyWorker(recipe, role)


def export_checkpoint(recipe: ResolvedRecipe, saved: Path, folder: Path) -> None:
    """In this process. The recipe is for one CPU rank."""
    runtime.prepare("cpu")
    from nemo_rl_mg.models.exporting import write_folder
    from nemo_rl_mg.models.model import Model
    from nemo_rl_mg.policy import checkpoint

    with groups.world_of_one(), runtime.parallel_state(recipe.parallel):
        model = Model(recipe)
        # Backed by files, so that the model need not fit in memory.
        for parameter in model.chunks[0].parameters():
            file = folder / "parameter"
            files.reserve(file, parameter.nbytes)
            mapped = torch.from_file(str(file), shared=True, size=parameter.numel(), dtype=parameter.dtype)
            parameter.data = mapped.view_as(parameter)
            file.unlink()
        if recipe.model.lora or (recipe.has_mtp and not recipe.model.train_mtp):  # the checkpoint lacks some weights
            model.import_weights()
            model.set_trainable_parameters()
        model.restore(checkpoint.read(saved, {"model": model.sharded_weights()})["model"])
        write_folder(folder, model.held_weights(), model.source, recipe)
        if model.adapters:
            (folder / "adapter").mkdir()
            write_adapter(folder / "adapter", model.adapters.factors(), recipe.model)
