"""Hugging Face model folders, read one tensor at a time and written one shard at a time.

safetensors writes each shard. The split into shards is ours, because huggingface_hub's `save_torch_state_dict` holds
every tensor before it writes the first. tests/models/test_folder.py shows that.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

SHARD_BYTES = 2 << 30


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
    """From the files' headers alone."""
    shapes = {}
    for file in hub.weight_files(folder):
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.offset_keys():
                    shapes[name] = tuple(tensors.get_slice(name).get_shape())
        except SafetensorError as error:
            raise InputError(f"model.name: {file} is damaged: {error}") from error
    return {name: shape for name, shape in shapes.items() if is_trained(name, config)}


def write_folder(folder: Path, weights: Iterable[tuple[str, Tensor]], source: Path, dtype: str) -> None:
    """Fill an empty folder with the `source` model, with these weights in place of its own."""
    writer = _ShardWriter(folder)
    for name, tensor in _with_untrained(weights, source):
        writer.add(name, tensor)
    writer.finish()
    _copy_side_files(folder, source)
    _write_config(folder, source, dtype)


class _ShardWriter:
    """Holds only the shard that is being filled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shard: dict[str, Tensor] = {}
        self._shard_bytes = 0
        self._shards_written = 0
        self._total_bytes = 0
        self._weight_map: dict[str, str] = {}  # each tensor's file

    def add(self, name: str, tensor: Tensor) -> None:
        if self._shard and self._shard_bytes + tensor.nbytes > SHARD_BYTES:
            self._write_shard(self._next_file_name())
        # Always a copy, since safetensors refuses tensors that share memory.
        self._shard[name] = tensor.to("cpu", copy=True).contiguous()
        self._shard_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def finish(self) -> None:
        if self._shards_written == 0:  # a model of one file has no index
            self._write_shard("model.safetensors")
            return
        self._write_shard(self._next_file_name())
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._weight_map}
        (self._folder / hub.INDEX).write_text(json.dumps(index, indent=2))

    def _next_file_name(self) -> str:
        """Without the usual `-of-00012`, since the count is not known until the end."""
        return f"model-{self._shards_written + 1:05}.safetensors"

    def _write_shard(self, file_name: str) -> None:
        save_file(self._shard, self._folder / file_name, metadata={"format": "pt"})
        for name in self._shard:
            self._weight_map[name] = file_name
        self._shard = {}
        self._shard_bytes = 0
        self._shards_written += 1


def _with_untrained(weights: Iterable[tuple[str, Tensor]], source: Path) -> Iterator[tuple[str, Tensor]]:
    """The weights, and then those tensors of `source` that they do not replace."""
    # If the head is not among the weights, the source's is a copy of the embedding that is now out of date.
    replaced = {"lm_head.weight"}
    for name, tensor in weights:
        replaced.add(name)
        yield name, tensor
    for file in hub.weight_files(source):
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                if name not in replaced:
                    yield name, tensors.get_tensor(name)


def _copy_side_files(folder: Path, source: Path) -> None:
    """The tokenizer's and the like, and any code that the model comes with."""
    files = [source / name for name in hub.SIDE_FILES]
    files += source.glob("*.py")
    for file in files:
        if file.exists():
            shutil.copyfile(file, folder / file.name)


def _write_config(folder: Path, source: Path, dtype: str) -> None:
    config = json.loads((source / "config.json").read_bytes())
    dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config]  # the second is its older name
    for key in dtype_keys or ["dtype"]:
        config[key] = dtype
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
