"""From `model.name` to a folder, without touching the network if the model has been downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from nemo_rl_mg.compat.cache import cache_directory, cached
from nemo_rl_mg.errors import InputError, RunError
from nemo_rl_mg.files import is_full_disk
from nemo_rl_mg.models.random_weights import write_random_model

INDEX = "model.safetensors.index.json"
TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json"]
TOKENIZER_FILES = [
    *TEMPLATE_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
]
SIDE_FILES = [
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    # For a vision tower, which an export keeps.
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
]
FINGERPRINT_PIECES = 64  # of each file
FINGERPRINT_PIECE_BYTES = 4096


def read_config(name: str) -> dict[str, Any]:
    """The model's config.json, and nothing more of it."""
    folder = _local(name)
    if folder is None:
        folder = _download(name, ["config.json"])
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.name: {folder} has no readable config.json: {error}") from error
    return dict(config)


def fetch(name: str) -> Path:
    """A folder that holds the whole model."""
    folder = _local(name)
    lacks_weights = folder is not None and not weight_files(folder)[0].exists()
    if lacks_weights and read_config(name).get("random_weights"):
        return _with_random_weights(name)
    is_hub_id = not Path(name).is_dir()
    if folder is None or (is_hub_id and not _is_whole(folder)):
        folder = _download_model(name, with_weights=True)
    for file in weight_files(folder):
        if not file.exists():
            raise InputError(f"model.name: {file} is missing. Weights must be safetensors.")
    return folder


def fetch_tokenizer(name: str) -> Path:
    """The folder of `model.tokenizer`, which need have no model in it."""
    key = "model.tokenizer"
    folder = _local(name, key, marker="tokenizer_config.json")
    if folder is not None:
        return folder
    from huggingface_hub import model_info

    with _hub_errors(name, key):
        on_hub = {sibling.rfilename for sibling in model_info(name).siblings or []}
    others = [file for file in SIDE_FILES if file in on_hub and file != "tokenizer_config.json"]
    return _download(name, [*others, "tokenizer_config.json"], key)  # last, so that a folder which has it is whole


def side_files(name: str) -> list[Path]:
    """The config and the tokenizer, without the weights."""
    folder = _local(name)
    is_hub_id = not Path(name).is_dir()
    if folder is None or (is_hub_id and not _has_tokenizer(folder)):
        folder = _download_model(name, with_weights=False)
    return [folder / file for file in SIDE_FILES if (folder / file).exists()]


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
    return [folder / file for file in sorted(set(weight_map.values()))]


def identity(name: str) -> str:
    """From pieces from all over the weights, which tell one model from another without reading it whole."""
    digest = xxhash.xxh3_64()
    for file in weight_files(fetch(name)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for piece in range(FINGERPRINT_PIECES):
                stream.seek(size * piece // FINGERPRINT_PIECES)
                digest.update(stream.read(FINGERPRINT_PIECE_BYTES))
    return f"a model with the fingerprint {digest.hexdigest()}"


def _with_random_weights(name: str) -> Path:
    files = side_files(name)
    config = read_config(name)
    del config["random_weights"]
    key = xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))
    return cached(cache_directory() / f"random-model-{key}", lambda folder: write_random_model(folder, config, files))


def _is_whole(folder: Path) -> bool:
    return all(file.exists() for file in weight_files(folder)) and _has_tokenizer(folder)


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").exists()


def _local(name: str, key: str = "model.name", marker: str = "config.json") -> Path | None:
    """The user's own folder, or the model's in the hub's cache, which may have only some of its files."""
    if Path(name).is_dir():
        return Path(name)
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"{key}: there is no folder {name}.")
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, marker)
    except ValueError as error:
        raise InputError(f"{key}: {name!r} is neither a folder nor a hub id.") from error
    return Path(config).parent if isinstance(config, str) else None


def _download_model(name: str, with_weights: bool) -> Path:
    from huggingface_hub import model_info

    with _hub_errors(name):
        on_hub = {sibling.rfilename for sibling in model_info(name).siblings or []}
        # Weights come last, so that a folder which has them has everything.
        folder = _download(name, [file for file in (*SIDE_FILES, INDEX) if file in on_hub])
        weights = [file.name for file in weight_files(folder)] if with_weights else []
        return _download(name, ["config.json", *weights])


def _download(name: str, files: list[str], key: str = "model.name") -> Path:
    """Returns their folder in the hub's cache."""
    from huggingface_hub import hf_hub_download

    with _hub_errors(name, key):
        paths = [hf_hub_download(name, file) for file in files]
        return Path(paths[0]).parent


@contextmanager
def _hub_errors(name: str, key: str = "model.name") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_full_disk(error):
            from huggingface_hub.constants import HF_HUB_CACHE

            raise RunError(f"{key}: the disk of {HF_HUB_CACHE} has no room for {name}.") from error
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{key}: {name} is not a folder, and the hub did not give it: {reason}") from error
