"""What a process does to become a rank of the policy. Megatron can't be imported before `runtime.prepare`."""

from pathlib import Path
from typing import Any

import torch

from nemo_rl_mg.config import Recipe, Role
from nemo_rl_mg.config.schema import Parallel
from nemo_rl_mg.distributed import groups
from nemo_rl_mg.models import runtime
from nemo_rl_mg.models.folder import write_folder
from nemo_rl_mg.models.peft_folder import write_adapter


def start_worker(recipe: Recipe, role: Role, address: groups.Address, rank: int) -> Any:
    runtime.prepare(recipe.cluster.device)
    from nemo_rl_mg.policy.worker import PolicyWorker

    groups.join_world(address, role, rank, recipe.trainer_ranks, recipe.cluster.device)
    return PolicyWorker(recipe, role)


def export_checkpoint(recipe: Recipe, saved: Path, folder: Path) -> None:
    """On this process's CPU, whatever the device and layout that saved it."""
    cluster = recipe.cluster.but(device="cpu", nodes=1, devices_per_node=1)
    recipe = recipe.but(cluster=cluster, parallel=Parallel(), model=recipe.model.but(megatron={}))
    runtime.prepare("cpu")
    from nemo_rl_mg.models.model import Model
    from nemo_rl_mg.policy import checkpoint

    with groups.world_of_one(), runtime.parallel_state(recipe.parallel):
        model = Model(recipe)
        # Backed by files, so that the model need not fit in memory.
        for parameter in model.chunks[0].parameters():
            file = folder / "parameter"
            mapped = torch.from_file(str(file), shared=True, size=parameter.numel(), dtype=parameter.dtype)
            parameter.data = mapped.view_as(parameter)
            file.unlink()
        if recipe.model.lora:
            model.import_weights()
            model.choose_what_learns()
        model.restore(checkpoint.read(saved, {"model": model.sharded_weights()})["model"])
        write_folder(folder, model.export_weights(), model.folder, recipe.model.dtype)
        if model.adapters:
            (folder / "adapter").mkdir()
            write_adapter(folder / "adapter", model.adapters.factors(model.export_weights), recipe.model)
