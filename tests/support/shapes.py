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
    "Qwen/Qwen3.5-35B-A3B": "qwen3.5-35b-a3b",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": "nemotron-3-super-120b-fp8",
    "openai/gpt-oss-20b": "gpt-oss-20b",
}
SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
TIED = {"tie_word_embeddings": True, "max_position_embeddings": 32768}
GLM_AIR = {
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": False,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000000,
    "max_position_embeddings": 131072,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
}
PUBLISHED = {
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", (2048, 8192, 16, 32, 8, 128256), TIED | {"head_dim": 64}),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", (896, 4864, 24, 14, 2, 151936), TIED),
    "zai-org/GLM-4.5-Air": ("glm4_moe", (4096, 10944, 46, 96, 8, 151552), GLM_AIR),
}


def write_shape(folder, name):
    if name in SHARED:
        file = Path(__file__).parents[3] / "shared/model-shapes" / SHARED[name] / "config.json"
        config = json.loads(file.read_text()) if file.exists() else pytest.skip("../shared is not here")
    else:
        kind, sizes, more = PUBLISHED[name]
        config = {"model_type": kind, "architectures": [f"{kind.title().replace('_', '')}ForCausalLM"]}
        config |= dict(zip(SIZES.split(), sizes, strict=True)) | more
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
