"""Ray's agents outlive a driver that is killed. This process waits for the driver's end, and clears up after it."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one Ray. However we end, it goes, and so do the processes of Ray that use it."""
    folder = tempfile.mkdtemp(prefix="ray")  # not in the run directory: the paths of Ray's sockets must be short
    with subprocess.Popen([sys.executable, "-P", __file__, folder], stdin=subprocess.PIPE, start_new_session=True):
        yield Path(folder).resolve()


def _kill_users(folder: Path) -> int:
    killed = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            is_ray = command.startswith("ray::") or "/ray/" in command
            if is_ray and any(Path(file.path).is_relative_to(folder) for file in process.open_files()):
                process.kill()
                killed += 1
    return killed


if __name__ == "__main__":
    sys.stdin.read()
    while _kill_users(Path(sys.argv[1]).resolve()):
        time.sleep(0.1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
