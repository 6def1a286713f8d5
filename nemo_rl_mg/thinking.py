"""How a model marks its thinking."""

import re
from typing import NamedTuple


class ThinkMarkers(NamedTuple):
    opening: str
    closing: str

    def split(self, reply: str, is_open: bool = False) -> tuple[str, str]:
        """Its thinking and its answer. `is_open` says that the prompt has begun the block.

        A block that never closes runs to the end, so a reply that was cut off there has no answer.
        """
        thinking, closes, rest = reply.rpartition(self.closing)
        if is_open and not closes:
            return reply.strip(), ""
        answer, opens, unclosed = rest.partition(self.opening)
        if not (closes or opens):
            return "", reply
        thinking = thinking.strip().removeprefix(self.opening)
        return (thinking + unclosed).strip(), answer.lstrip()


KNOWN_MARKERS = (
    ThinkMarkers("<think>", "</think>"),
    ThinkMarkers("[THINK]", "[/THINK]"),
    ThinkMarkers("<seed:think>", "</seed:think>"),
    ThinkMarkers("◁think▷", "◁/think▷"),
    ThinkMarkers("<|channel>thought", "<channel|>"),
    ThinkMarkers("<|START_THINKING|>", "<|END_THINKING|>"),
    ThinkMarkers("<|begin_of_thought|>", "<|end_of_thought|>"),
)
CLOSING_TAG = re.compile(r"[<\[]\|?/[\w:]{0,20}(?:think|thought|reasoning)\w{0,20}\|?[>\]]", re.IGNORECASE)


def markers_in(text: str) -> ThinkMarkers:
    """`text` has a model's chat template and added tokens. A model without any may be asked for the usual ones."""
    for markers in KNOWN_MARKERS:
        if markers.closing in text:
            return markers
    for closing in CLOSING_TAG.findall(text):  # such as </thought> and </mm:think>
        opening = closing.replace("/", "")
        if opening in text:
            return ThinkMarkers(opening, closing)
    return KNOWN_MARKERS[0]
