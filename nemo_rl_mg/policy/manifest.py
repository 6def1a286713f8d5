"""The file that is written last into a saved policy: its format, its counts, and a checksum of every other file."""

from pathlib import Path
from typing import Any

import xxhash

from nemo_rl_mg import files
from nemo_rl_mg.errors import DamagedCheckpoint

NAME = "manifest.json"
FORMAT = 1


def checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def write(folder: Path, checksums: dict[str, str], **counts: int) -> None:
    files.write_record(folder / NAME, FORMAT, counts | {"files": checksums})


def read(folder: Path) -> dict[str, Any]:
    return files.read_record(folder / NAME, FORMAT)


def verify(folder: Path, share: int = 0, shares: int = 1) -> None:
    """Ranks take a share of the files each."""
    for name, expected in sorted(read(folder)["files"].items())[share::shares]:
        if not (folder / name).is_file() or checksum(folder / name) != expected:
            raise DamagedCheckpoint(f"{folder / name} is missing, or has changed since it was written.")
