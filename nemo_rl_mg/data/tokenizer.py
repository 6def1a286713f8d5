"""Loads a model's tokenizer, and the ids that end its replies."""

import json
from pathlib import Path
from typing import Any

from nemo_rl_mg.errors import InputError


def load_tokenizer(folder: Path, key: str = "model.name") -> Any:
    """Where `transformers` knows the model or its tokenizer only by the folder's own code, tokenizer.json serves."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaders: list[Any] = [AutoTokenizer]
    if (folder / "tokenizer.json").exists():
        loaders.append(PreTrainedTokenizerFast)
    errors = []
    for loader in loaders:
        try:
            return loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            errors.append(error)
    raise InputError(
        f"{key}: {folder} has no tokenizer that loads: {errors[0]}\n"
        "A model's own code is never run, so a tokenizer that is code needs a tokenizer.json in its place."
    ) from errors[0]


def read_stop_ids(folder: Path, tokenizer_eos_id: int | None) -> set[int]:
    """Every EOS id that the model names anywhere. A chat model often ends a turn with another than its tokenizer's."""
    stop_ids = [tokenizer_eos_id]
    for file in (folder / "config.json", folder / "generation_config.json"):
        if not file.exists():
            continue
        config = json.loads(file.read_bytes())
        for section in (config, config.get("text_config", {})):
            eos = section.get("eos_token_id")
            stop_ids += eos if isinstance(eos, list) else [eos]
    return {token for token in stop_ids if token is not None}
