"""Hugging Face model folders, read and written one tensor at a time."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub

SHARD_BYTES = 2 << 30


def is_trained(name: str, config: Any) -> bool:
    """Not so: multi-token prediction layers, RoPE tables, and a second copy of tied embeddings."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    is_extra_layer = name.startswith("mtp.") or (layer and int(layer[1]) >= config.num_hidden_layers)
    return not (
        is_extra_layer or name.endswith(".inv_freq") or (name == "lm_head.weight" and config.tie_word_embeddings)
    )


def trained_shapes(folder: Path, config: Any) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for file in hub.weight_files(folder):
        try:
            with safe_open(file, "pt") as tensors:
                shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
        except SafetensorError as error:
            raise InputError(f"model.name: {file} is damaged: {error}") from error
    return {name: shape for name, shape in shapes.items() if is_trained(name, config)}


def write_folder(folder: Path, weights: Iterable[tuple[str, Tensor]], source: Path, dtype: str) -> None:
    """Fill an empty folder with the `source` model, with these weights in place of its own."""
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    held = total = 0

    def flush(file: str) -> None:
        save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in _with_untrained(weights, source):
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush(f"model-{len(set(files.values())) + 1:05}.safetensors")
            held = 0
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush(f"model-{len(set(files.values())) + 1:05}.safetensors" if files else "model.safetensors")
    if len(set(files.values())) > 1:
        (folder / hub.INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
    for file in (*(source / name for name in hub.SIDE_FILES), *source.glob("*.py")):
        if file.exists():
            shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config |= dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _with_untrained(weights: Iterable[tuple[str, Tensor]], source: Path) -> Iterator[tuple[str, Tensor]]:
    written = {
        "lm_head.weight"
    }  # if it is not among the weights, it is a copy of the embedding that is now out of date
    for name, tensor in weights:
        written.add(name)
        yield name, tensor
    for file in hub.weight_files(source):
        with safe_open(file, "pt") as tensors:
            yield from ((name, tensors.get_tensor(name)) for name in tensors.offset_keys() if name not in written)
