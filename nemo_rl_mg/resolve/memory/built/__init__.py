"""The `Architecture` of a model, read off Megatron's own modules for it, which are built on the meta device.

Importing Megatron takes seconds and patches torch, so another process does it, and the user's cache keeps the result.
`worker`, `layers` and `weights` belong to that process.
"""

import contextlib
import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from nemo_rl_mg.compat.cache import cache_directory, cached
from nemo_rl_mg.config import Recipe
from nemo_rl_mg.models.configs import ModelConfig, config_of
from nemo_rl_mg.resolve.memory.architecture import Architecture
from nemo_rl_mg.resolve.memory.built.process import BUILDER, Request

# All that decides what is built. compat/bridge.py has the bridge's version.
UPSTREAMS = ("megatron-core", "transformers")
ROOT = Path(__file__).parents[3]
OWN_PACKAGES = ("compat", "models", "resolve/memory")

AS_JSON = TypeAdapter(Architecture)
FILE_NAME = "architecture.json"


def architecture_of(recipe: Recipe) -> Architecture:
    return _architecture(config_of(recipe.model), recipe.has_mtp)


@functools.lru_cache(maxsize=8)  # a search plans many layouts of a model
def _architecture(config: ModelConfig, has_mtp: bool) -> Architecture:
    request = Request(config.whole, has_mtp, needs_transformer_engine=not config.family.is_tested)
    key = hashlib.sha256(json.dumps([request, _versions()], sort_keys=True).encode())
    folder = cache_directory() / "architectures" / key.hexdigest()[:32]
    if folder.exists():
        return AS_JSON.validate_json((folder / FILE_NAME).read_bytes())

    config.for_transformers()  # what this refuses need not wait for Megatron
    architecture = BUILDER.build(request)

    def write(draft: Path) -> None:
        (draft / FILE_NAME).write_bytes(AS_JSON.dump_json(architecture, exclude_defaults=True))

    with contextlib.suppress(OSError):  # a cluster's cache may be read-only
        cached(folder, write)
    return architecture


@functools.cache
def _versions() -> list[str]:
    """Ours is a hash of the source, which changes within a version for whoever adds a family."""
    own = hashlib.sha256()
    for package in OWN_PACKAGES:
        for file in sorted((ROOT / package).rglob("*.py")):
            own.update(file.read_bytes())
    return [own.hexdigest(), *map(version, UPSTREAMS)]
