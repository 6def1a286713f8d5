"""This rank's part of a Hugging Face model, as Megatron modules."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl_mg.config import ResolvedRecipe, Role
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.building import build_chunks
from nemo_rl_mg.models.experts import ExpertExporter, Read, is_expert
from nemo_rl_mg.models.families import family_of, shape_of
from nemo_rl_mg.models.folder import is_trained, trained_shapes
from nemo_rl_mg.models.lora import Adapters
from nemo_rl_mg.models.value_head import replace_output_layer

VOCABULARY_WEIGHTS = ("embeddings.weight", "lm_head.weight")  # the ends of their names
MOST_PROBLEMS_SHOWN = 5

Shapes = dict[str, tuple[int, ...]]  # by a weight's name in the folder


class Model:
    """Needs `runtime.prepare` before this module is imported, and `runtime.parallel_state` while it lives."""

    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._recipe = recipe
        self._device = torch.device(recipe.cluster.device)
        self.folder = hub.fetch(recipe.model.name)
        family = family_of(hub.read_config(recipe.model.name))
        self.shape = shape_of(recipe)
        try:
            self.bridge = AutoBridge.from_hf_pretrained(self.folder)
        except ValueError as error:
            raise InputError(f"model.name: Megatron-Bridge can't import it: {error}") from error
        self.hf_config = self.bridge.hf_pretrained.config.get_text_config()
        self.chunks = build_chunks(self.bridge, recipe, family)
        self.config = self.chunks[0].config
        self.adapters: Adapters | None = None

        # A task maps one of Megatron's parameters to its names in the folder.
        # The bridge exports all but the experts of a tested family, whose names and shapes are known.
        self._bridge_tasks: list[WeightConversionTask] = []
        self._expert_tasks: list[WeightConversionTask] = []
        for task in self._conversion_tasks():
            if family.is_tested and is_expert(task):
                self._expert_tasks.append(task)
            else:
                self._bridge_tasks.append(task)
        self._experts = ExpertExporter(self._expert_tasks, block_bytes=int(recipe.generation.bucket_mib * 2**20))

    def import_weights(self) -> None:
        """Read the folder's weights, one at a time. Any that is missing, extra or misshapen is an error."""
        # The bridge would pad or pass over some of them, so first see what an export would hold.
        expected = {name: tuple(tensor.shape) for name, tensor in self.export_weights()}
        found = trained_shapes(self.folder, self.hf_config)
        problems = _mismatches(expected, found)
        if problems:
            shown = "; ".join(problems[:MOST_PROBLEMS_SHOWN])
            if len(problems) > MOST_PROBLEMS_SHOWN:
                shown += f", and {len(problems) - MOST_PROBLEMS_SHOWN} more"
            raise InputError(f"model.name: in {self.folder}, the weight {shown}.")
        self.bridge.load_hf_weights(self.chunks)

    def set_trainable_parameters(self, role: Role = "policy") -> None:
        """After the import, since the folder has neither adapters nor a value head."""
        is_trained_role = role != "teacher"
        for chunk in self.chunks:
            chunk.requires_grad_(is_trained_role)
        if self._recipe.model.freeze_router:
            self._freeze_routers()
        if self._recipe.model.lora and is_trained_role:
            self.adapters = Adapters(self.chunks, self._bridge_tasks + self._expert_tasks, self._recipe)
        if role == "critic":  # after the adapters, which would freeze the value head too
            self._bridge_tasks = [task for task in self._bridge_tasks if "output_layer" not in task.global_param_name]
            for chunk in self.chunks:
                replace_output_layer(chunk)

    def export_weights(self, read: Read | None = None) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor in turn, by its name in the folder, adapters merged. Every rank must read to the end."""
        if read is None:
            read = self._with_adapter_merged
        weights = self.bridge.export_hf_weights(
            self.chunks, show_progress=False, conversion_tasks=self._tasks_reading(read), merge_adapter_weights=False
        )
        for name, tensor in weights:
            if not is_trained(name, self.hf_config):
                continue
            if name.endswith(VOCABULARY_WEIGHTS):
                # The bridge takes the padding off the vocabulary only under the most common names.
                tensor = tensor[: self.shape.vocab_size]
            yield name, tensor.detach()
        yield from self._experts.export(self._device, read)

    def sharded_weights(self) -> dict[int, dict[str, ShardedTensor | ShardedTensorFactory]]:
        """For a checkpoint, by chunk and name. With LoRA, only those that learn.

        Tensors alone: Megatron would add objects that belong to one layout, or to Transformer Engine.
        """
        by_chunk = {}
        for index, chunk in enumerate(self.chunks):
            tensors = {}
            for name, part in chunk.sharded_state_dict(metadata=checkpoint_metadata()).items():
                is_tensor = isinstance(part, ShardedTensor | ShardedTensorFactory)
                if is_tensor and (self.adapters is None or part.data.requires_grad):
                    tensors[name] = part
            by_chunk[index] = tensors
        return by_chunk

    @torch.no_grad()
    def restore(self, loaded: dict[int, dict[str, Tensor]]) -> None:
        """From what a checkpoint gives for `sharded_weights`."""
        for index, chunk in enumerate(self.chunks):
            state = chunk.state_dict(keep_vars=True)
            for name, tensor in loaded.get(index, {}).items():
                state[name].copy_(tensor)

    def _conversion_tasks(self) -> list[WeightConversionTask]:
        try:
            return self.bridge.get_conversion_tasks(self.chunks)
        except ValueError as error:
            reason, _, _ = str(error).partition("If the HF config")  # the rest is advice for the bridge's developers
            on_one_line = " ".join(reason.split())
            raise InputError(f"model.name: {on_one_line}") from error

    def _freeze_routers(self) -> None:
        for chunk in self.chunks:
            for module in chunk.modules():
                if isinstance(module, TopKRouter):
                    module.requires_grad_(False)

    def _with_adapter_merged(self, weight: Tensor) -> Tensor:
        return weight if self.adapters is None else self.adapters.merged(weight)

    def _tasks_reading(self, read: Read) -> Iterator[WeightConversionTask]:
        """One at a time, since `read` may copy each weight."""
        for task in self._bridge_tasks:
            if task.param_weight is None:  # it is on another pipeline stage
                yield task
            else:
                yield replace(task, param_weight=read(task.param_weight))


def _mismatches(expected: Shapes, found: Shapes) -> list[str]:
    problems = [f"{name} is missing" for name in expected if name not in found]
    problems += [
        f"{name} is not part of the model that config.json describes" for name in found if name not in expected
    ]
    for name, shape in expected.items():
        if name in found and found[name] != shape:
            problems.append(f"{name} has the shape {list(found[name])}, but config.json makes it {list(shape)}")
    return problems


def checkpoint_metadata() -> dict[str, Any]:
    return {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "singleton_local_shards": False,
        "distrib_optim_sharding_type": "fully_reshardable",
    }
