"""A small random model of each family, with a tokenizer of single characters."""

import copy
import string

import tokenizers
import torch
import transformers

from nemo_rl_mg.compat.transformers_mamba import without_gpu_kernels

VOCAB = 101  # no tensor-parallel size divides it
SPECIAL = ["<pad>", "<s>", "</s>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)

OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that vLLM takes on a CPU
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
MAMBA = {"num_hidden_layers": None, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}

SHORT_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}  # the tests' sequences are longer
LATENT = EXPERTS | {
    "head_dim": None,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
DELTA_NET = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
QWEN_MROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
NEMOTRON_MOE = (
    MAMBA
    | EXPERTS
    | {
        "hybrid_override_pattern": "ME*EM",
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 48,
        "routed_scaling_factor": 2.5,
    }
)
# With few heads, all of a key's scores are often cut to 0, and which of such keys are chosen is left to chance.
INDEXER = {"index_topk": 12, "index_head_dim": 32, "index_n_heads": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
# Those that are published with a vision tower: what the outer config has besides the text model's.
OUTER = {
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
    "kimi_k25": {
        "vision_config": TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 32,
    },
}

# A row for each family: its `model_type`, and what differs from COMMON.
MODELS = {
    "llama": (
        "llama",
        {
            "tie_word_embeddings": True,
            "max_position_embeddings": 16384,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
        },
    ),
    "qwen2": ("qwen2", {"head_dim": None, "hidden_size": 128}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "router_aux_loss_coef": 0.1}),
    "nemotron_h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M*-M-"}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON_MOE),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}}),
    "qwen3_next": ("qwen3_next", QWEN_EXPERTS | DELTA_NET),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen3_5": ("qwen3_5", DELTA_NET | {"tie_word_embeddings": True, "rope_parameters": QWEN_MROPE | SHORT_YARN}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        QWEN_EXPERTS | DELTA_NET | {"rope_parameters": QWEN_MROPE | {"rope_type": "default"}},
    ),
    "nemotron_3": ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32}),
    "glm4_moe": (
        "glm4_moe",
        EXPERTS
        | {
            "n_routed_experts": 4,
            "n_shared_experts": 2,
            "attention_bias": True,
            "use_qk_norm": True,
            "routed_scaling_factor": 2.5,
        },
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"first_k_dense_replace": None}),
    "gpt_oss": (
        "gpt_oss",
        {
            "intermediate_size": 32,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 8,
            "rope_parameters": SHORT_YARN | {"rope_theta": 1.5e5, "truncate": False},
        },
    ),
    "kimi_k25": ("kimi_k25", LATENT | {"rope_parameters": YARN | SHORT_YARN | {"rope_theta": 5e4}}),
    "minimax_m2": (
        "minimax_m2",
        {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16},
    ),
    "deepseek_v32": ("deepseek_v32", LATENT | INDEXER | {"rope_parameters": YARN | SHORT_YARN | {"rope_theta": 1e4}}),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | INDEXER),
}


def model_class(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def save_tokenizer(folder, template=TEMPLATE, adds_bos=False):
    characters = [*SPECIAL, *string.printable[:95], "\n"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: id_ for id_, text in enumerate(characters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(
        folder
    )


def save_model(folder, name, seed=0, dtype=torch.float32, gain=1.0, stacked=False, **changes):
    """Every tensor is random, since ones and zeros would hide a weight that was never loaded.

    `gain` scales what each layer adds to the residual stream. A `stacked` one is saved as `transformers` holds it.
    """
    model_type, options = MODELS[name]
    options = {
        key: list(value) if type(value) is tuple else value
        for key, value in (COMMON | options | changes).items()
        if value is not None
    }
    if model_type in OUTER:
        tying = {"tie_word_embeddings": options.get("tie_word_embeddings", False)}
        options = OUTER[model_type] | tying | {"text_config": options}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    with without_gpu_kernels():
        model = model_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 * (gain if key.endswith(OUTPUTS) else 1))
        else:
            tensor.copy_(noise * 0.2 + ("norm" in key and bool(tensor.any())))
    model.to(dtype).save_pretrained(folder, save_original_format=not stacked)
    save_tokenizer(folder)
    return folder
