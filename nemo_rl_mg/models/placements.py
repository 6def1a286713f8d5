"""Where each of this rank's parameters lies in the model's plain tensors, by the bridge's own mappings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from nemo_rl_mg.compat.bridge_mappings import follows_its_mappings, without_collectives
from nemo_rl_mg.models.addresses import Addresses, NotASlice
from nemo_rl_mg.models.names import is_draft
from nemo_rl_mg.resharding.slices import Box, TensorInfo, boxes_of_range, matrix_shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

VOCABULARY_WEIGHTS = ("embeddings.weight", "embed_tokens.weight", "lm_head.weight")  # the ends of their names

# The stretch of a flattened parameter that this rank keeps, and where that starts. Only under FSDP is it not the whole.
ShardOf = Callable[[Tensor], tuple[Tensor, int]]


def whole_shard(parameter: Tensor) -> tuple[Tensor, int]:
    return parameter.detach().view(-1), 0


class Placement(NamedTuple):
    """A rectangle of one of Megatron's parameters that is also one of a tensor in the folder."""

    name: str  # of the tensor
    box: Box  # in the tensor
    parameter: Tensor
    local_box: Box  # in the parameter

    def part(self, box: Box) -> "Placement":
        return Placement(self.name, box, self.parameter, box.moved(self.box, self.local_box))

    def in_shard(self, shard_of: ShardOf) -> Iterator["Placement"]:
        """The parts of it that this rank keeps."""
        shard, start = shard_of(self.parameter)
        _, columns = matrix_shape(self.parameter.shape)
        for kept in boxes_of_range(start, start + len(shard), columns):
            if local_box := kept.intersection(self.local_box):
                yield self.part(local_box.moved(self.local_box, self.box))

    def view(self, shard_of: ShardOf) -> Tensor:
        """Its values, as a matrix. It must lie in the rank's shard."""
        shard, start = shard_of(self.parameter)
        _, columns = matrix_shape(self.parameter.shape)
        first = self.local_box.top * columns + self.local_box.left - start
        return shard.as_strided(self.box.shape, (columns, 1), shard.storage_offset() + first)


@dataclass
class Placements:
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # the whole ones, of which the rank has these parts
    parts: list[Placement] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)  # that are made of those parts, and perhaps of padding
    # The tasks of parameters that are no plain slices, such as those that are transposed or shifted on the way.
    # The bridge converts those itself, with collectives.
    gathered: list[WeightConversionTask] = field(default_factory=list)


def place_parameters(bridge: AutoBridge, tasks: list[WeightConversionTask], vocab_size: int) -> Placements:
    """It reads no weight and calls no other rank, so the parameters may be on the meta device."""
    own_tasks = [task for task in tasks if task.param_weight is not None]
    family_bridge = bridge._model_bridge
    if not follows_its_mappings(family_bridge):
        return Placements(gathered=own_tasks)

    placements = Placements()
    config = bridge.hf_pretrained.config.get_text_config()
    # Addresses are on the host, whatever a mode takes the default device for.
    with without_collectives(Addresses.elsewhere), _disable_current_modes(), torch._C.DisableTorchFunction():
        for task in own_tasks:
            try:
                exported = _export_addresses(family_bridge, task, bridge.hf_pretrained.state)
                tensors = {
                    name: without_padding(name, tensor, vocab_size)
                    for name, tensor in exported.items()
                    if is_exported(name, config)
                }
                parts = [part for name, tensor in tensors.items() for part in _parts(name, tensor, task.param_weight)]
            except NotASlice:
                placements.gathered.append(task)
                continue
            placements.parts += parts
            placements.parameters.append(task.param_weight)
            for name, tensor in tensors.items():
                placements.tensors[name] = TensorInfo(tuple(tensor.shape), tensor.dtype)
    return placements


def is_exported(name: str, config: "PreTrainedConfig") -> bool:
    """The bridge also exports copies of the embedding, for a tied head and for draft layers."""
    if name == "lm_head.weight":
        return not config.tie_word_embeddings
    return not (is_draft(name, config.num_hidden_layers) and name.endswith(("embed_tokens.weight", "head.weight")))


def without_padding(name: str, tensor: Tensor, vocab_size: int) -> Tensor:
    """Megatron pads the vocabulary until the tensor-parallel ranks can share it."""
    return tensor[:vocab_size] if name.endswith(VOCABULARY_WEIGHTS) else tensor


def _export_addresses(bridge: Any, task: WeightConversionTask, folder_state: Any) -> dict[str, Tensor]:
    if getattr(task.mapping, "is_grouped_export", False):
        raise NotASlice("The bridge stacks it with the other experts.")
    mapped = task.mapping.megatron_to_hf(Addresses.of(task.param_weight), task.megatron_module)
    exported: dict[str, Tensor] = bridge.maybe_modify_converted_hf_weight(task, dict(mapped), folder_state)

    # An import runs the other way, so it too must take the folder's tensors as they are.
    for name in task.hf_param_names:
        if name not in exported or bridge.maybe_modify_loaded_hf_weight(name, exported) is not exported[name]:
            raise NotASlice("The bridge changes it as it loads.")
    return exported


def _parts(name: str, tensor: Tensor, parameter: Tensor) -> list[Placement]:
    if not isinstance(tensor, Addresses):
        raise NotASlice(f"{name} is not made of the parameter.")
    return [Placement(name, box, parameter, local_box) for box, local_box in tensor.own_boxes(parameter)]
