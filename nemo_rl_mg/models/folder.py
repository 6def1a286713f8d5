"""What a Hugging Face model folder holds, from its files' headers alone."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import _getdtype

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub


class StoredTensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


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
