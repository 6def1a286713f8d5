"""A source's LoRA, whose modules have PEFT's or Megatron's names."""

import re

from nemo_rl_mg.commands.convert.model_facts import facts_of
from nemo_rl_mg.commands.convert.source import Source

ALL_KINDS = ["attention", "mlp", "experts", "mamba"]
ATTENTION = ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"linear_qkv", "linear_proj"})
MLP = ({"gate_proj", "up_proj", "down_proj"}, {"linear_fc1", "linear_fc2"})
LATENT_ATTENTION = {f"linear_{name}_proj" for name in ("q", "q_down", "q_up", "kv_down", "kv_up")}
NEVER_ADAPTED = re.compile(r"out_proj|lm_head|output_layer|router|visual|vision")


def translate(source: Source, rank: str, alpha: str, targets: str, excluded: str) -> None:
    """The arguments are the source's keys."""
    kinds = _kinds(source, targets)
    if not all(NEVER_ADAPTED.search(name) for name in _names(source, excluded)):
        source.refuse(excluded, "single modules can't be left without an adapter here", None)
    if source.number(alpha) <= 0:
        source.refuse(alpha, "it must be above 0")
    source.set("model.lora", {"rank": source.count(rank), "alpha": source.number(alpha) or None, "targets": kinds})
    source.notes.append(
        "LoRA's q, k and v share their first factor here, as do gate and up, and its first values are drawn anew. "
        "The generator gets merged weights."
    )
    if "experts" in kinds and facts_of(source.ours.get("model.name")).has_grouped_experts_only:
        source.set("model.layer_spec", "portable")
        source.notes.append(
            "This model's experts take adapters only on the portable layers. For Transformer Engine's, take "
            "model.layer_spec away, and experts out of model.lora.targets."
        )


def _kinds(source: Source, key: str) -> list[str]:
    names = set(_names(source, key))
    if names <= {"all-linear"}:
        return ALL_KINDS
    kinds = []
    if any(spelling <= names for spelling in ATTENTION):
        kinds.append("attention")
        names = names.difference(*ATTENTION, LATENT_ATTENTION)
    if any(spelling <= names for spelling in MLP):
        kinds += ["mlp", "experts"]
        names = names.difference(*MLP)
    if "in_proj" in names:
        kinds.append("mamba")
        names -= {"in_proj", "out_proj"}
    if names:
        reason = "adapters go on all of attention's projections, or all of an MLP's, or both"
        source.refuse(key, reason, "all-linear")
    return kinds or ALL_KINDS


def _names(source: Source, key: str) -> list[str]:
    value = source.get(key) or []
    return [str(name) for name in value] if isinstance(value, list) else [str(value)]
