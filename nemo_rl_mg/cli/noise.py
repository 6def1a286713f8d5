"""Keeps what other libraries print out of the command's own output."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


def silence_upstream() -> None:
    """Their errors still show."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    warnings.simplefilter("ignore")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


@contextmanager
def upstream_output_to(log: Path) -> Iterator[None]:
    """For work in this process that imports Megatron. Our own warnings still show."""
    ours, logger = logging.StreamHandler(), logging.getLogger("nemo_rl_mg")
    logger.addHandler(ours)
    with log.open("a") as file, redirect_stdout(file), redirect_stderr(file):
        try:
            yield
        finally:
            logger.removeHandler(ours)
            logging.disable()  # handlers that were made meanwhile hold the closed file
