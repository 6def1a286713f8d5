"""What a Hugging Face model folder holds, from its files' headers alone."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.resharding.slices import matrix_shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class StoredTensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        _, columns = matrix_shape(self.shape)
        return columns * self.dtype.itemsize


def is_trained(name: str, config: "PreTrainedConfig") -> bool:
    """False for multi-token prediction layers, RoPE tables, and a second copy of tied embeddings."""
    if name.startswith("mtp.") or name.endswith(".inv_freq"):
        return False
    if name == "lm_head.weight":
        return not config.tie_word_embeddings
    # Some families number their multi-token prediction layers on from the last ordinary one.
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return layer is None or int(layer[1]) < config.num_hidden_layers


def trained_shapes(folder: Path, config: "PreTrainedConfig") -> dict[str, tuple[int, ...]]:
    return {name: stored.shape for name, stored in stored_tensors(folder).items() if is_trained(name, config)}


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    stored = {}
    for file in hub.weight_files(folder):
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.offset_keys():
                    header = tensors.get_slice(name)
                    stored[name] = StoredTensor(file, tuple(header.get_shape()), _getdtype(header.get_dtype()))
        except SafetensorError as error:
            raise InputError(f"model.name: {file} is damaged: {error}") from error
    return stored
