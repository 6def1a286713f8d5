"""How a worker says that its work is getting on. One that stops saying so is taken for stuck."""

_marks = 0


def mark_progress() -> None:
    """Call it for each small unit of a long job: a micro-batch, a decoding step, a tensor."""
    global _marks
    _marks += 1


def progress_marks() -> int:
    return _marks
