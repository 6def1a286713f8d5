"""vLLM's request types and reply parsers, for the driver, which starts no engine. Importing this takes seconds."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Their parsers refuse a tokenizer without these, but use the ids only when they stream.
STREAMING_TOKENS = (
    "<|python_tag|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
)


@contextmanager
def _without_side_effects() -> Iterator[None]:
    """vLLM's import sets variables that the run's workers would inherit, and takes over the driver's logging."""
    environment = dict(os.environ)
    os.environ["VLLM_CONFIGURE_LOGGING"] = "0"
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)


with _without_side_effects():
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionToolsParam
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.exceptions import VLLMValidationError
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers.hf import get_cached_tokenizer
    from vllm.tool_parsers import ToolParserManager

# They log a traceback for each call that they can't read, and a policy in training writes many.
for name in ("vllm.tool_parsers", "vllm.parser", "vllm.reasoning"):
    logging.getLogger(name).setLevel(logging.CRITICAL)

__all__ = [
    "AnthropicMessagesRequest",
    "ChatCompletionRequest",
    "ChatCompletionToolsParam",
    "ReasoningParserManager",
    "ResponsesRequest",
    "ToolParserManager",
    "VLLMValidationError",
    "tokenizer_for_parsers",
]


def tokenizer_for_parsers(tokenizer: Any) -> Any:
    """A parser is made for each reply, and each asks for the whole vocabulary, which this one builds only once."""
    cached = get_cached_tokenizer(tokenizer)
    vocabulary = cached.get_vocab()
    for token in STREAMING_TOKENS:
        vocabulary.setdefault(token, -1)
    return cached
