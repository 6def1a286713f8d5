"""From `model.name` to a folder, without touching the network if the model has been downloaded."""

import json
from pathlib import Path
from typing import Any

import xxhash

from nemo_rl_mg.compat.cache import cache_directory, cached
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.random_weights import write_random_model

INDEX = "model.safetensors.index.json"
SIDE_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
]


def read_config(name: str) -> dict[str, Any]:
    """The model's config.json, and nothing more of it."""
    folder = _local(name) or _download(name, ["config.json"])
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {folder} has no readable config.json: {error}") from error
    return dict(config)


def fetch(name: str) -> Path:
    """A folder that holds the whole model."""
    folder = _local(name)
    if folder and not weight_files(folder)[0].exists() and read_config(name).get("random_weights"):
        return _with_random_weights(name)
    if not Path(name).is_dir() and not (folder and _is_whole(folder)):
        folder = _download(name)
    assert folder is not None
    if missing := [file for file in weight_files(folder) if not file.exists()]:
        raise InputError(f"model.name: {missing[0]} is missing. Weights must be safetensors.")
    return folder


def side_files(name: str) -> list[Path]:
    """The config and the tokenizer, without the weights."""
    folder = _local(name)
    if not (folder and (Path(name).is_dir() or (folder / "tokenizer_config.json").exists())):
        folder = _download(name, weights=False)
    return [folder / file for file in SIDE_FILES if (folder / file).exists()]


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    return [folder / file for file in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


def identity(name: str) -> str:
    """From pieces from all over the weights, which tell one model from another without reading it whole."""
    digest = xxhash.xxh3_64()
    for file in weight_files(fetch(name)):
        with file.open("rb") as stream:
            for piece in range(64):
                stream.seek(file.stat().st_size * piece // 64)
                digest.update(stream.read(4096))
    return f"a model with the fingerprint {digest.hexdigest()}"


def _with_random_weights(name: str) -> Path:
    files, config = side_files(name), read_config(name)
    del config["random_weights"]
    key = xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))
    return cached(cache_directory() / f"random-model-{key}", lambda folder: write_random_model(folder, config, files))


def _is_whole(folder: Path) -> bool:
    return all(file.exists() for file in (*weight_files(folder), folder / "tokenizer_config.json"))


def _local(name: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"model.name: there is no folder {name}.")
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError as error:
        raise InputError(f"model.name: {name!r} is neither a folder nor a hub id.") from error
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str, files: list[str] | None = None, weights: bool = True) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    try:
        if files is None:
            listed = {sibling.rfilename for sibling in model_info(name).siblings or []}
            # Weights come last, so that a folder which has them has everything.
            files = [file for file in (*SIDE_FILES, INDEX) if file in listed]
            folder = _download(name, files)
            files = ["config.json", *(file.name for file in weight_files(folder) if weights)]
        return [Path(hf_hub_download(name, file)) for file in files][0].parent  # noqa: RUF015 (all must download)
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model.name: {name} is not a folder, and the hub did not give it: {reason}") from error
