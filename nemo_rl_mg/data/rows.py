"""A row of a data set, and the limits that every kind of file is held to."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl_mg.errors import InputError

Row = dict[str, Any]  # by column
NumberedRows = Iterator[tuple[int, Row]]  # each with the line that it starts on, counted from 1
HeaderTest = Callable[[list[str]], bool]  # whether these cells of a CSV file's line are the names of its columns

LARGEST_ROW = 16 << 20  # characters
DEEPEST_ROW = 32
BLOCK_ROWS = 256  # of an Arrow table, that are handled at once

# What the error handler `surrogateescape` makes of a byte that it can't decode.
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def check_text(path: Path, line_number: int, text: str) -> None:
    if len(text) > LARGEST_ROW:
        raise InputError(f"{path}, line {line_number}: a row may have at most {LARGEST_ROW:,} characters.")
    has_undecoded_bytes = not text.isascii() and UNDECODED_BYTE.search(text)  # the first test is far quicker
    if has_undecoded_bytes or "\0" in text:  # UTF-16 without a byte-order mark is full of NULs
        raise InputError(f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8.")
