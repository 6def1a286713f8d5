"""Ray's agents outlive a driver that is killed. This process waits for the driver's end, and clears up after it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# A unix socket's path has at most 107 bytes, and Ray's take up to 78 of them:
# /rayXXXXXXXX/session_2026-01-31_23-59-59_999999_4194304/sockets/plasma_store.1
LONGEST_PARENT_BYTES = 107 - 78
SHORT_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one Ray. However we end, it goes, and so do the processes of Ray that use it."""
    folder = _make_short_folder()
    command = [sys.executable, "-P", __file__, folder]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    try:
        yield Path(folder)
    finally:
        reaper.communicate()  # closes its input, and waits for the end of its output


def _make_short_folder() -> str:
    """In TMPDIR, unless that leaves no room for the names of Ray's sockets."""
    for name in (tempfile.gettempdir(), *SHORT_PARENTS):
        parent = Path(name).resolve()
        if len(bytes(parent)) <= LONGEST_PARENT_BYTES:
            with suppress(OSError):
                return tempfile.mkdtemp(prefix="ray", dir=parent)
    raise OSError(f"Ray's sockets need a TMPDIR that can be written to, of at most {LONGEST_PARENT_BYTES} bytes.")


def _kill_users(folder: Path) -> int:
    """Kills the processes of Ray that have a file open in the folder, and counts them."""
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
    for number in (signal.SIGTERM, signal.SIGUSR1):  # which a scheduler may send to every process of the job
        signal.signal(number, signal.SIG_IGN)
    # Slurm's proctrack/linuxproc signals all of a task's descendants, but not Ray's daemons, which are orphans.
    # To outlive the task, this must be an orphan too.
    if os.fork():
        os._exit(0)
    sys.stdin.read()  # returns once the driver closes the pipe, or dies
    while _kill_users(Path(sys.argv[1]).resolve()):
        time.sleep(0.1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
