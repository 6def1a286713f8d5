"""A safetensors file that is filled a few rows at a time. safetensors' own writer needs all of its tensors at once."""

import json
from pathlib import Path

import torch
from safetensors.torch import _TYPES as DTYPES
from torch import Tensor

from nemo_rl_mg.resharding.slices import TensorInfo

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_ALIGNMENT = 8


class ShardFile:
    """The format is the header's length in 8 bytes, the header in JSON, and then the tensors with no gap."""

    def __init__(self, path: Path, tensors: dict[str, TensorInfo]) -> None:
        self._path = path
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._offsets: dict[str, int] = {}
        offset = 0
        # The widest types come first, so that each tensor starts at a multiple of its own width.
        for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            end = offset + info.nbytes
            header[name] = {"dtype": DTYPE_NAMES[info.dtype], "shape": info.shape, "data_offsets": [offset, end]}
            self._offsets[name] = offset
            offset = end

        text = json.dumps(header).encode()
        text += b" " * (-len(text) % HEADER_ALIGNMENT)
        self._data_start = path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        """`rows` is a matrix, of whole rows of the tensor."""
        row_bytes = rows.shape[1] * rows.dtype.itemsize
        data = rows.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        with self._path.open("r+b") as file:
            file.seek(self._data_start + self._offsets[name] + first_row * row_bytes)
            file.write(data.data)
