"""Ends this process when another that it depends on has ended."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.2


@contextmanager
def watchdog(find_failure: Callable[[], str | None]) -> Iterator[None]:
    """Meanwhile, a thread ends the process with status 1 as soon as `find_failure` gives a message.

    It raises nothing, because the main thread may be in a call to Ray that waits for what has died. No save can finish
    without every node, and Ray's reaper clears up after us.
    """
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_SECONDS):
            failure = find_failure()
            if failure:
                print(f"Error: {failure}", file=sys.stderr, flush=True)
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
