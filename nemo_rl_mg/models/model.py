"""This rank's part of a Hugging Face model, as Megatron modules."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.building import build_chunks
from nemo_rl_mg.models.experts import Experts, Read, is_expert
from nemo_rl_mg.models.families import family_of, shape_of
from nemo_rl_mg.models.folder import is_trained, trained_shapes
from nemo_rl_mg.models.lora import Adapters
from nemo_rl_mg.models.value_head import replace_output_layer

VOCABULARY = ("embeddings.weight", "lm_head.weight")


class Model:
    """Needs `runtime.prepare` before this module is imported, and `runtime.parallel_state` while it lives."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self.folder, self._recipe = hub.fetch(recipe.model.name), recipe
        family = family_of(hub.read_config(recipe.model.name))
        self.shape = shape_of(recipe)
        try:
            self.bridge = AutoBridge.from_hf_pretrained(self.folder)
        except ValueError as error:
            raise InputError(f"model.name: Megatron-Bridge can't import it: {error}") from error
        self.hf_config = self.bridge.hf_pretrained.config.get_text_config()
        self.chunks = build_chunks(self.bridge, recipe, family)
        self.config = self.chunks[0].config
        try:
            self._tasks = self.bridge.get_conversion_tasks(self.chunks)
        except ValueError as error:
            raise InputError(f"model.name: {' '.join(str(error).partition('If the HF config')[0].split())}") from error
        self._expert_tasks = [task for task in self._tasks if family.is_tested and is_expert(task)]
        self._tasks = [task for task in self._tasks if not (self._expert_tasks and is_expert(task))]
        self._experts = Experts(self._expert_tasks, int(recipe.generation.bucket_mib * 2**20))
        self.adapters: Adapters | None = None
        self._device = torch.device(recipe.cluster.device)

    def import_weights(self) -> None:
        """Read the folder's weights, one at a time. Any that is missing, extra or misshapen is an error."""
        # The bridge would pad or pass over some of them, so first see what an export would hold.
        wanted = {name: tuple(tensor.shape) for name, tensor in self.export_weights()}
        found = trained_shapes(self.folder, self.hf_config)
        problems = [
            *(f"{name} is missing" for name in wanted if name not in found),
            *(f"{name} is not part of the model that config.json describes" for name in found if name not in wanted),
            *(
                f"{name} has the shape {list(found[name])}, but config.json makes it {list(shape)}"
                for name, shape in wanted.items()
                if found.get(name, shape) != shape
            ),
        ]
        if problems:
            more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise InputError(f"model.name: in {self.folder}, the weight {'; '.join(problems[:5])}{more}.")
        self.bridge.load_hf_weights(self.chunks)

    def set_trainable_parameters(self, role: Role = "policy") -> None:
        """After the import."""
        for chunk in self.chunks:
            chunk.requires_grad_(role != "teacher")
            for module in chunk.modules():
                if isinstance(module, TopKRouter) and self._recipe.model.freeze_router:
                    module.requires_grad_(False)
        if self._recipe.model.lora and role != "teacher":
            self.adapters = Adapters(self.chunks, self._tasks + self._expert_tasks, self._recipe)
        if role == "critic":
            self._tasks = [task for task in self._tasks if "output_layer" not in task.global_param_name]
            for chunk in self.chunks:
                replace_output_layer(chunk)

    def export_weights(self, read: Read | None = None) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor in turn, by its name in the folder, adapters merged. Every rank must read to the end."""
        read = read or (self.adapters.merged if self.adapters else lambda weight: weight)
        tasks = (
            task if task.param_weight is None else replace(task, param_weight=read(task.param_weight))
            for task in self._tasks
        )
        weights = self.bridge.export_hf_weights(
            self.chunks, show_progress=False, conversion_tasks=tasks, merge_adapter_weights=False
        )
        for name, tensor in weights:
            if is_trained(name, self.hf_config):
                # The bridge takes the padding off the vocabulary only under the most common names.
                yield name, (tensor[: self.shape.vocab_size] if name.endswith(VOCABULARY) else tensor).detach()
        yield from self._experts.export(self._device, read)

    def sharded_weights(self) -> dict[int, dict[str, Any]]:
        """For a checkpoint, by chunk and name. With LoRA, only those that learn.

        Tensors alone: Megatron would add objects that belong to one layout, or to Transformer Engine.
        """
        return {
            index: {
                name: part
                for name, part in chunk.sharded_state_dict(metadata=checkpoint_metadata()).items()
                if isinstance(part, ShardedTensor | ShardedTensorFactory)
                and (part.data.requires_grad or not self.adapters)
            }
            for index, chunk in enumerate(self.chunks)
        }

    @torch.no_grad()
    def restore(self, loaded: dict[int, dict[str, Tensor]]) -> None:
        for index, chunk in enumerate(self.chunks):
            own = chunk.state_dict(keep_vars=True)
            for name, tensor in loaded.get(index, {}).items():
                own[name].copy_(tensor)


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
        "distrib_optim_sharding_type": "fully_reshardable",
    }
