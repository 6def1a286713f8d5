"""Reads gpt-oss's replies. vLLM's parser for them downloads a vocabulary, which a cluster's nodes may not reach.

<|channel|>analysis<|message|>I need the tide.<|end|>
<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Oban"}
"""

import re

MARKER = "<|channel|>"
RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


def read_harmony(text: str) -> tuple[str, str, list[tuple[str, str]]]:
    """Its thinking, its answer, and the name and the arguments of each call."""
    thinking = []
    answer = []
    calls = []
    for message in text.split("<|end|>"):
        header, has_header, body = message.rpartition("<|message|>")
        if not has_header and MARKER in body:  # it was cut off in the header
            continue
        recipient = RECIPIENT.search(header)
        if recipient:
            calls.append((recipient[1], body))
        elif f"{MARKER}analysis" in header:
            thinking.append(body)
        elif body:
            answer.append(body)
    return "\n".join(thinking), "\n".join(answer), calls
