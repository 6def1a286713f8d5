"""The first row of `benchmarks.step`, alone and beside a process that never rests.

Run: python -m benchmarks.busy_process GSM8K.jsonl
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.step import our_step, prepare, questions_in

NEW_TOKENS, STEPS = 32, 2
TIME = "timing/train/total_step_time"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), questions_in(sys.argv[1]), tokens=None)
        alone, _ = our_step(folder, NEW_TOKENS, STEPS)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside, _ = our_step(folder, NEW_TOKENS, STEPS)
            finally:
                busy.kill()
    print(f"Alone {alone[TIME]:.1f} s, beside it {beside[TIME]:.1f} s: {beside[TIME] / alone[TIME]:.2f} times as long")
