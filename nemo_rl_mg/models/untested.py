"""What is known of the architectures that have no family, so that the driver can refuse those which can't be trained.

The driver never imports the bridge. tests/commands/test_check_model.py holds these tables to it, and to `check-model`.
"""

from typing import Any

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.families import Config

# The bridge's architectures. The trainer scores tokens in an `output_processor`, which only these models take...
WITH_OUTPUT_PROCESSOR = """
    BailingMoeV2ForCausalLM BeamForCausalLM DeepseekV3ForCausalLM DeepseekV4ForCausalLM Ernie4_5_MoeForCausalLM
    Ernie5_5_MoeForCausalLM Exaone4ForCausalLM Exaone4_5_ForConditionalGeneration ExaoneMoEForCausalLM
    ExaoneMoeForCausalLM Gemma3ForCausalLM Gemma4ForCausalLM Glm4MoeForCausalLM Glm4MoeLiteForCausalLM
    GlmMoeDsaForCausalLM GptOssForCausalLM HYV3ForCausalLM Inkling2ForConditionalGeneration KimiK2ForCausalLM
    KimiK3ForConditionalGeneration LlamaForCausalLM MiMoForCausalLM MiMoV2FlashForCausalLM MiniCPMO MiniMaxM2ForCausalLM
    MistralForCausalLM MuseSparkForCausalLM MuseSparkForConditionalGeneration NemotronHForCausalLM
    NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3
    NemotronLabsDiffusionModel OlmoeForCausalLM Qwen2ForCausalLM Qwen2_5OmniForConditionalGeneration Qwen2_5OmniModel
    Qwen3ASRForConditionalGeneration Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM
    Qwen3OmniMoeForConditionalGeneration Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration
    Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5ForTokenClassification Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration Qwen4ExpForCausalLM SarvamMLAForCausalLM SarvamMoEForCausalLM Step3p5ForCausalLM
    Step3p7ForConditionalGeneration
"""
# ...and these don't.
WITHOUT_OUTPUT_PROCESSOR = """
    DiffusionGemmaForBlockDiffusion Ernie4_5_VLMoeForConditionalGeneration FalconH1ForCausalLM
    Gemma3ForConditionalGeneration Gemma4ForConditionalGeneration Glm4vMoeForConditionalGeneration
    Glm5NextForConditionalGeneration KimiK25ForConditionalGeneration MegatronBertForMaskedLM
    MiniMaxM3SparseForConditionalGeneration Mistral3ForConditionalGeneration MuseGlimmerForConditionalGeneration
    Qwen2AudioForConditionalGeneration Qwen2_5_VLForConditionalGeneration Qwen4ExpForConditionalGeneration
"""
# The bridge has config classes for these, which `transformers` lacks.
MODEL_TYPES_OF_THE_BRIDGE = ("bailing_moe_v2", "ernie5_5", "ernie5_5_moe")

TWO_LAYERS_OF_EACH = "the bridge makes two layers of each, and the trainer counts an MoE's routes by the model's own"
# By `model_type`, like the next table.
CAUSES = {
    "beam": TWO_LAYERS_OF_EACH,
    "deepseek_v4": TWO_LAYERS_OF_EACH,
}

# The values that keys of config.json may have, besides null. With any other, the bridge's model is another function.
POST_NORMS = {"rms_norm_eps": (1e-5,)}  # the norms after attention and after the MLP have that built in
ALLOWS: dict[str, dict[str, tuple[Any, ...]]] = {
    "exaone4": POST_NORMS | {"rope_type": ("default", "llama3")},
    "exaone_moe": {"rope_type": ("default", "llama3")},
    "gemma3_text": POST_NORMS,
    "hy_v3": {"rope_type": ("default", "yarn")},
    "olmoe": {"rope_type": ("default", "yarn"), "clip_qkv": ()},
}


def check_architecture(config: Config) -> None:
    if cause := _cause(config):
        raise InputError(f"model.name: {config.get('model_type')} models can't be trained: {cause}.")


def _cause(config: Config) -> str | None:
    from transformers import CONFIG_MAPPING

    model_type = str(config.get("model_type"))
    architectures = set(config.get("architectures") or ())
    if architectures & set(WITHOUT_OUTPUT_PROCESSOR.split()):
        return "the bridge's model does not hand over its hidden states, from which the trainer scores tokens"
    if not architectures & set(WITH_OUTPUT_PROCESSOR.split()):
        return f"Megatron-Bridge has no mapping for the architectures {sorted(architectures)}"
    if model_type not in CONFIG_MAPPING and model_type not in MODEL_TYPES_OF_THE_BRIDGE:
        return "`transformers` does not have them, and a model's own code is never run"
    if model_type == "mimo_v2_flash" and "swa_rope_theta" not in config:
        return "the bridge needs keys such as swa_rope_theta, which a config written by `transformers` lacks"
    return CAUSES.get(model_type)
