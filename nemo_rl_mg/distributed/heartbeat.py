"""A worker's sign of life, once a second, by way of Ray's key-value store.

It tells two faults apart. A frozen process sends none. A stuck one still does, and says that its work has stalled.
"""

import faulthandler
import json
import sys
import threading
import time
import traceback
from dataclasses import asdict, dataclass

from ray.experimental import internal_kv

from nemo_rl_mg.progress import progress_marks


@dataclass(frozen=True)
class Deadlines:
    heartbeat_seconds: float
    stall_seconds: float | None


@dataclass(frozen=True)
class Heartbeat:
    count: int
    stuck_at: list[str]  # the frames of a call that has made no progress for `stall_seconds`, outermost first


def read_heartbeat(actor_id: str) -> Heartbeat | None:
    """None until the process has started."""
    text = internal_kv._internal_kv_get(f"heartbeat {actor_id}")
    return None if text is None else Heartbeat(**json.loads(text))


class HeartbeatThread(threading.Thread):
    def __init__(self, actor_id: str, deadlines: Deadlines) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._actor_id = actor_id
        self._deadlines = deadlines
        self.working_thread: int | None = None  # the one that is in a call

    def run(self) -> None:
        count = 0
        last_marks = progress_marks()
        stalled_seconds = 0  # in beats and not by the clock, which runs on while a job is suspended
        stuck_at: list[str] = []
        while True:
            thread = self.working_thread
            marks = progress_marks()
            if thread is None or marks != last_marks:
                last_marks, stalled_seconds, stuck_at = marks, 0, []
            else:
                stalled_seconds += 1
                limit = self._deadlines.stall_seconds
                if limit is not None and stalled_seconds >= limit and not stuck_at:
                    stuck_at = traceback.format_stack(sys._current_frames()[thread])
                    print(f"No progress for {stalled_seconds} s, at:\n{''.join(stuck_at)}", flush=True)

            count += 1
            internal_kv._internal_kv_put(f"heartbeat {self._actor_id}", json.dumps(asdict(Heartbeat(count, stuck_at))))
            # If a call never lets go of the interpreter's lock, this thread stops too. Then C code logs the stacks.
            faulthandler.dump_traceback_later(1 + self._deadlines.heartbeat_seconds)
            time.sleep(1)
