"""Writing that a crash can't leave half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from nemo_rl_mg.errors import DamagedCheckpoint, InputError


def write_text(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(text, encoding="utf-8")
    _flush(draft)
    draft.replace(file)


def append_text(file: Path, text: str) -> None:
    with file.open("a", encoding="utf-8") as stream:
        stream.write(text)
    _flush(file)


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
    """Gives an empty draft, which takes the folder's name once it is whole and on disk."""
    if not replace and folder.exists() and not _is_empty_folder(folder):
        raise InputError(f"{folder} already exists. Name a new or empty folder.")
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # a killed writer's
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        remove_folder(folder)
        draft.rename(folder)
        _flush(folder.parent)  # which holds the new name
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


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
