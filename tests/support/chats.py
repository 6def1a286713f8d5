"""Tokenizers of bytes, with any chat template. TRL ships the published templates of many models."""

import importlib.util
import json
import re
from pathlib import Path

import tokenizers
import transformers

from nemo_rl_mg.config.schema import Data
from nemo_rl_mg.data.chat import Chat

# The tokens at which each model stops. The first is its EOS.
PUBLISHED = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_coder": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "nemotron_3_nano": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>", "<|eom_id|>"],
    "deepseekv3": ["<｜end▁of▁sentence｜>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "glm4_7": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
}
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
POUR = {
    "type": "function",
    "function": {
        "name": "pour",
        "description": "Pour tea.",
        "parameters": {"type": "object", "properties": {"cups": {"type": "integer"}, "hot": {"type": "boolean"}}},
    },
}


def save_tokenizer(folder, template, stops, special=(), added=(), **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id_ for id_, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*stops, *special])
    core.add_tokens(list(added))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=stops[0], chat_template=template, **options
    )
    tokenizer.save_pretrained(folder)
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))


def published_chat(folder, name):
    """As in the real tokenizers, <|this|> is special, and DeepSeek's <｜this｜> and the markup of tools are not."""
    trl = Path(importlib.util.find_spec("trl").origin).parent
    template = (trl / f"chat_templates/{name}.jinja").read_text()
    special = sorted(set(re.findall(r"<\|\w+\|>", template)))
    added = sorted(set(re.findall(r"<｜[^｜]+｜>", template)) - set(PUBLISHED[name]))
    added += [token for token in MARKUP if token in template]
    save_tokenizer(folder, template, PUBLISHED[name], special, added, bos_token="<|bos|>")
    return Chat(Path(folder), Data())


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", **more):
    return {"role": "assistant", "content": text, **more}


def calling(name="pour", call_id="abcdefghi", **arguments):
    return assistant(
        tool_calls=[{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}]
    )


def result(text, call_id="abcdefghi"):
    return {"role": "tool", "content": text, "tool_call_id": call_id}
