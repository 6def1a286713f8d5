"""The file that is written last into a saved policy: its format, its counts, and a checksum of every other file."""

from pathlib import Path
from typing import Any

import xxhash

from nemo_rl_mg import files
from nemo_rl_mg.errors import DamagedCheckpoint

NAME = "manifest.json"
FORMAT = 1
READ_BYTES = 4 << 20


def checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as stream:
        while block := stream.read(READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def write(folder: Path, checksums: dict[str, str], **counts: int) -> None:
    files.write_record(folder / NAME, FORMAT, counts | {"files": checksums})


def read(folder: Path) -> dict[str, Any]:
    return files.read_record(folder / NAME, FORMAT)


def verify(folder: Path, share: int = 0, shares: int = 1) -> None:
    """Ranks take a share of the files each."""
    checksums = read(folder)["files"]
    for name in sorted(checksums)[share::shares]:
        file = folder / name
        if not file.is_file() or checksum(file) != checksums[name]:
            raise DamagedCheckpoint(f"{file} is missing, or has changed since it was written.")
