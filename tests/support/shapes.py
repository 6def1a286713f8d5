"""The config.json of each model that a bundled recipe names, without the hub."""

import json
from pathlib import Path

import pytest

SHARED = {
    "nvidia/NVIDIA-Nemotron-Nano-12B-v2": "nemotron-nano-12b-v2",
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2": "nemotron-nano-9b-v2",
    "Qwen/Qwen3-30B-A3B": "qwen3-30b-a3b",
    "Qwen/Qwen3-235B-A22B": "qwen3-235b-a22b",
    "deepseek-ai/DeepSeek-V3": "deepseek-v3",
}
SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
PUBLISHED = {
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", (2048, 8192, 16, 32, 8, 128256), {"head_dim": 64}),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", (896, 4864, 24, 14, 2, 151936), {}),
}


def write_shape(folder, name):
    if name in SHARED:
        file = Path(__file__).parents[3] / "shared/model-shapes" / SHARED[name] / "config.json"
        config = json.loads(file.read_text()) if file.exists() else pytest.skip("../shared is not here")
    else:
        kind, sizes, more = PUBLISHED[name]
        config = {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"], "tie_word_embeddings": True}
        config |= dict(zip(SIZES.split(), sizes, strict=True)) | more | {"max_position_embeddings": 32768}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
