"""The user's cache of things that first use fetches or builds."""

import compileall
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.files import is_full_disk, writing


def cache_directory() -> Path:
    chosen = os.environ.get("NEMO_RL_MG_CACHE")
    if chosen:
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nemo-rl-mg"


def cached(folder: Path, make: Callable[[Path], None]) -> Path:
    """Let `make` fill `folder` once. The folder appears whole or not at all, whoever else is making it."""
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with writing(folder), FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.exists():  # another process may have made it while this one waited for the lock
            draft = Path(scratch, folder.name)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder


def cached_wheel(name: str, version: str, sha256: str) -> Path:
    """A folder for `sys.path` that holds this wheel, without its dependencies."""

    def unpack(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            wheel = download(name, version, sha256, Path(scratch))
            shutil.unpack_archive(wheel, folder, "zip")
        compileall.compile_dir(folder, quiet=2)

    return cached(cache_directory() / f"{name}-{version}", unpack)


def package_index() -> str | None:
    return os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")


def download(name: str, version: str, sha256: str, folder: Path) -> Path:
    """Fetch the file of a release that has this hash. Returns a wheel's path, or an sdist unpacked in `folder`."""
    import unearth

    index = package_index()
    finder = unearth.PackageFinder(index_urls=[index] if index else [])
    hashes = {"sha256": [sha256]}
    try:
        package = finder.find_best_match(f"{name}=={version}", hashes=hashes).best
        if package is None:
            raise LookupError("the index has no file with the pinned hash")
        return finder.download_and_unpack(package.link, folder, hashes=hashes)
    except Exception as error:
        if is_full_disk(error):
            raise RunError(f"The disk of {folder} has no room for {name} {version}.") from error
        raise RunError(
            f"Could not fetch {name} {version}: {error}. Run `nemo-rl-mg setup` where the package index can be reached."
        ) from error
