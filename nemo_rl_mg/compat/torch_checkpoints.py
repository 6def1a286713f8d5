"""torch's distributed checkpoints keep their index and their objects as pickles, and reading one can run any code.

Megatron restricts only the index, and to a wider list of names than our checkpoints need.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO
from unittest.mock import patch

import torch
from torch.distributed.checkpoint import filesystem

DTYPES = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
# The names that an index may have, by their module.
ALLOWED = {
    "torch.distributed.checkpoint.metadata": [
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
    ],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.serialization": ["_get_layout"],
    "torch": ["Size", *DTYPES],
    "pathlib": ["PosixPath"],
}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, []):
            raise pickle.UnpicklingError(f"The checkpoint's index names {module}.{name}, which is not plain data.")
        return super().find_class(module, name)


@contextmanager
def running_no_code() -> Iterator[None]:
    indexes: dict[str, Any] = {}  # Megatron asks for one twice, and a large model's takes seconds

    def load(file: BinaryIO) -> Any:
        if file.name not in indexes:
            indexes[file.name] = _PlainData(file).load()
        return indexes[file.name]

    restricted = SimpleNamespace(load=load)
    with patch.object(filesystem, "pickle", restricted), patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        yield
