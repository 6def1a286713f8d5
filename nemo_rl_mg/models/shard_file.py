"""A safetensors file that is filled a few rows at a time. safetensors' own writer needs all of its tensors at once."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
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
        self._tensors = tensors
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
        os.truncate(path, self._data_start + offset)  # so that what is not yet written can be read

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        """`rows` is a matrix, of whole rows of the tensor."""
        self._write(name, first_row * rows.shape[1], rows)

    @contextmanager
    def changing(self, name: str, index: int) -> Iterator[Tensor]:
        """Gives `tensor[index]` as it is so far, and then writes it back."""
        (_, *shape), dtype = self._tensors[name]
        first_element = index * math.prod(shape)
        part = torch.empty(shape, dtype=dtype, device="cpu")
        with self._path.open("rb") as file:
            file.seek(self._position(name, first_element))
            file.readinto(_bytes_of(part))
        yield part
        self._write(name, first_element, part)

    def _write(self, name: str, first_element: int, values: Tensor) -> None:
        data = _bytes_of(values.to("cpu", self._tensors[name].dtype).contiguous())
        with self._path.open("r+b") as file:
            file.seek(self._position(name, first_element))
            file.write(data)

    def _position(self, name: str, element: int) -> int:
        return self._data_start + self._offsets[name] + element * self._tensors[name].dtype.itemsize


def _bytes_of(values: Tensor) -> memoryview:
    return values.view(-1).view(torch.uint8).numpy().data
