"""Weights for a folder that has only a config and a tokenizer."""

import json
import shutil
from pathlib import Path
from typing import Any

from nemo_rl_mg.files import write_text, writing


def write_random_model(folder: Path, config: dict[str, Any], files: list[Path], seed: int = 0) -> None:
    """With copies of the `files`. The same config and seed always give the same weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from nemo_rl_mg.compat.transformers_mamba import without_gpu_kernels

    folder.mkdir(exist_ok=True)
    write_text(folder / "config.json", json.dumps(config))
    with torch.random.fork_rng(devices=[]), without_gpu_kernels():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    with writing(folder):
        model.save_pretrained(folder)
        for file in files:
            if file.name != "config.json":
                shutil.copyfile(file, folder / file.name)
