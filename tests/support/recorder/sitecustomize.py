"""With this folder on PYTHONPATH, every process notes each line of ours in $RECORDED_LINES when it first runs it.

coverage.py writes when a process ends, and a run's workers are killed.
"""

import os
import sys
from contextlib import suppress

PACKAGE = "/nemo_rl_mg/"
FILE = os.open(os.environ["RECORDED_LINES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(code, line):
    if PACKAGE in code.co_filename:
        with suppress(OSError):  # a test of a full disk limits the size of every file
            os.write(FILE, f"{code.co_filename.rpartition(PACKAGE)[2]}:{line}\n".encode())
    return sys.monitoring.DISABLE


sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "lines")
sys.monitoring.register_callback(sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE, note)
sys.monitoring.set_events(sys.monitoring.COVERAGE_ID, sys.monitoring.events.LINE)
