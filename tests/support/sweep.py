"""Runs `check-model` on every tested family and each of the bridge's text architectures, for tools/sweep-families."""

import argparse
import copy
import json
import tempfile
from pathlib import Path

from nemo_rl_mg.models.families import family_of, tested_families

RESULTS = Path(__file__).parents[1] / "data/families.json"

# Where the default config of `transformers` is unlike any published one.
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
CHANGES = {
    "deepseek_v4": {"rope_parameters": YARN},
    "kimi_k25": {"tie_word_embeddings": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
}
# The bridge names none for these, and `transformers` does not have them.
MODEL_TYPES = {"SarvamMLAForCausalLM": "sarvam_mla", "SarvamMoEForCausalLM": "sarvam_moe"}


def stored_rows():
    return json.loads(RESULTS.read_text())


def registered():
    """Each architecture of the bridge's, with the `model_type` that it names for it, if any. Needs Megatron."""
    from megatron.bridge.models.conversion.model_bridge import get_model_bridge

    return {
        getattr(key, "__name__", key): getattr(get_model_bridge(key), "MODEL_TYPE", None)
        for key in get_model_bridge._exact_types
    }


def models():
    """Each row's architecture and `model_type`."""
    from transformers.models.auto import modeling_auto

    from nemo_rl_mg.commands.check_model.processes import with_megatron

    text_classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classes = {
        "kimi_k2": "DeepseekV3ForCausalLM",
        **text_classes,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    classes |= {name: text_classes[name] for name in text_classes if name.endswith("_text")}
    pairs = {(classes[model_type], model_type) for model_type in tested_families()}
    for architecture, named in with_megatron("portable", registered).items():
        if architecture.endswith("ForCausalLM"):
            known = [model_type for model_type, name in classes.items() if name == architecture]
            pairs |= {(architecture, model_type) for model_type in known or [named or MODEL_TYPES[architecture]]}
    return sorted(pairs, key=lambda pair: (pair[0].lower(), pair))


def default_config(architecture, model_type):
    """That of `transformers`. A type that it lacks gets its family's, or else Llama's, which only names sizes."""
    from transformers import CONFIG_MAPPING

    config = {"architectures": [architecture], "model_type": model_type}
    known_as = model_type if model_type in CONFIG_MAPPING else family_of(config).model_types.get(model_type, "llama")
    defaults = CONFIG_MAPPING[known_as](**copy.deepcopy(CHANGES.get(model_type, {})))
    return json.loads(defaults.to_json_string(use_diff=False)) | config


def check(architecture, model_type, *overrides):
    from nemo_rl_mg.commands.check_model.check import check_model

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(default_config(architecture, model_type)))
        return check_model(folder, overrides)


def row_of(architecture, model_type, verdict):
    reason = "" if verdict.kind == "agrees" else verdict.reason
    return {"architecture": architecture, "model_type": model_type, "verdict": verdict.kind, "reason": reason}


def main():
    from nemo_rl_mg.cli.noise import silence_upstream

    parser = argparse.ArgumentParser(prog="tools/sweep-families", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these; the other rows stay as they are")
    only = set(parser.parse_args().model_types)
    silence_upstream()
    pairs = models()
    if unknown := only - {model_type for _, model_type in pairs}:
        parser.error(f"no row has the model_type {', '.join(sorted(unknown))}")

    stored = {(row["architecture"], row["model_type"]): row for row in stored_rows()} if only else {}
    rows = []
    for pair in pairs:
        if pair in stored and pair[1] not in only:
            rows.append(stored[pair])
            continue
        verdict = check(*pair)
        print(f"== {' '.join(pair)}\n{verdict}\n", flush=True)
        rows.append(row_of(*pair, verdict))
    RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    from tests.support import sweep  # under its own name, by which another process finds `registered`

    sweep.main()
