"""Writing that a crash can't leave half done, and that names its path when the disk is full."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import xxhash

from nemo_rl_mg.errors import DamagedCheckpoint, InputError, RunError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, and a limit on one file's size
INNER_DRAFT = ".draft"
INNER_OLD = ".old"
NOT_CONTENTS = (INNER_DRAFT, "lost+found")  # a killed writer's draft, and what a new file system comes with


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk has no path. This gives it one."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise
    except Exception as error:
        if is_full_disk(error) and not isinstance(error, InputError | RunError):
            raise RunError(f"Writing {path} failed: {error}") from error  # such as safetensors' own
        raise


def is_full_disk(error: BaseException) -> bool:
    """By its words, since libraries wrap the system's error in their own, or give only its text."""
    text = f"{error} {error.__cause__ or error.__context__}"
    return any(os.strerror(number) in text for number in NO_ROOM)


def has_no_room(folder: Path) -> bool:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return False
    return usage.free == 0 and usage.total > 0  # some network file systems report no size


def write_text(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    try:
        with writing(file):
            draft.write_text(text, encoding="utf-8")
            _flush(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def append_text(file: Path, text: str) -> None:
    with writing(file):
        with file.open("a", encoding="utf-8") as stream:
            stream.write(text)
        _flush(file)


def reserve(file: Path, size: int) -> None:
    """Make a file whose blocks are on the disk. A write to a mapped file that finds none free kills the process."""
    with file.open("wb") as stream:
        os.posix_fallocate(stream.fileno(), 0, max(size, 1))


def write_record(file: Path, version: int, record: dict[str, Any]) -> None:
    """JSON, with a format version and a checksum of its own."""
    stored = {"format": version, "checksum": _checksum(record), **record}
    write_text(file, json.dumps(stored, indent=1) + "\n")


def read_record(file: Path, newest_version: int) -> dict[str, Any]:
    try:
        record = dict(json.loads(file.read_bytes()))
        version = int(record.pop("format"))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedCheckpoint(f"{file} can't be read: {error}") from error
    if version > newest_version:
        raise InputError(f"{file} has format {version}, from a later release. This one reads up to {newest_version}.")
    stored_checksum = record.pop("checksum", None)
    if stored_checksum != _checksum(record):
        raise DamagedCheckpoint(f"{file} has changed since it was written.")
    return record


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


@contextmanager
def new_folder(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Gives an empty draft, which takes the folder's name once it is whole and on disk.

    A folder that must stay itself, such as a mount point, has the draft inside it, and then takes the draft's files.
    """
    is_empty = folder.is_dir() and not _contents(folder)
    if not replace and folder.exists() and not is_empty:
        raise InputError(f"{folder} already exists. Name a new or empty folder.")
    stays = is_empty or (folder.is_dir() and _is_link_or_mount_point(folder))
    draft = folder / INNER_DRAFT if stays else folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # a killed writer's
    draft.mkdir(parents=True)
    try:
        with writing(folder):
            yield draft
            for path in (*draft.rglob("*"), draft):
                _flush(path)
            if stays:
                _replace_contents(folder, draft)
            else:
                remove_folder(folder)
                draft.rename(folder)
            _flush(draft.parent)  # which holds the new names
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _contents(folder: Path) -> list[Path]:
    """The JSON files come last, since a reader takes config.json or a manifest as the sign of a whole folder."""
    paths = [path for path in folder.iterdir() if path.name not in NOT_CONTENTS]
    return sorted(paths, key=lambda path: (path.name == "config.json", path.suffix == ".json"))


def _is_link_or_mount_point(folder: Path) -> bool:
    mount_points = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}  # bind mounts too
    return folder.is_symlink() or str(folder.resolve()) in mount_points


def _replace_contents(folder: Path, draft: Path) -> None:
    """The old ones go into the draft, to be removed with it."""
    new_paths = _contents(draft)
    (draft / INNER_OLD).mkdir()
    for path in reversed(_contents(folder)):
        path.rename(draft / INNER_OLD / path.name)
    for path in new_paths:
        path.rename(folder / path.name)


def remove_folder(folder: Path) -> None:
    """It is renamed first, so that a crash can't leave a part of it under its own name."""
    if not folder.exists():
        return
    hidden = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
