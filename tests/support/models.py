"""A small random model of each family, with a tokenizer of single characters."""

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
    "nemotron_h_moe": (
        "nemotron_h",
        MAMBA
        | EXPERTS
        | {
            "hybrid_override_pattern": "ME*EM",
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 48,
            "routed_scaling_factor": 2.5,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        EXPERTS
        | {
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
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN},
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        EXPERTS
        | {
            "num_experts": 4,
            "shared_expert_intermediate_size": 48,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
        },
    ),
}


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


def save_model(folder, name, seed=0, dtype=torch.float32, gain=1.0, **changes):
    """Every tensor is random, since ones and zeros would hide a weight that was never loaded.

    `gain` scales what each layer adds to the residual stream.
    """
    model_type, options = MODELS[name]
    options = {
        key: list(value) if type(value) is tuple else value
        for key, value in (COMMON | options | changes).items()
        if value is not None
    }
    with without_gpu_kernels():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **options))
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 * (gain if key.endswith(OUTPUTS) else 1))
        else:
            tensor.copy_(noise * 0.2 + ("norm" in key and bool(tensor.any())))
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder
