"""The tokenizer that a recipe uses: its model's own, or that of `model.tokenizer`."""

import json
import shutil
from pathlib import Path
from typing import Any

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.config.schema import Data, Model
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.tokenizer import load_tokenizer, read_stop_ids
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import config_of


def tokenizer_folder(model: Model) -> Path:
    return hub.fetch_tokenizer(model.tokenizer) if model.tokenizer else _own_folder(model)


def _own_folder(model: Model) -> Path:
    """It may lack the weights, which `audit` and `rescore` don't need."""
    return hub.side_files(model.name)[0].parent


def load_chat(recipe: Recipe) -> Chat:
    model = recipe.model
    key = "model.tokenizer" if model.tokenizer else "model.name"
    chat = Chat(tokenizer_folder(model), recipe.data, recipe.generation.stop_strings, key)
    if model.tokenizer:
        _check_fit(chat.tokenizer, model)
        chat.stop_ids |= read_stop_ids(_own_folder(model), None)  # a base model still ends a text in its own way
    return chat


def write_named_tokenizer(folder: Path, recipe: Recipe) -> None:
    """Puts the recipe's tokenizer, chat template and stop tokens in place of the model's own, in an export."""
    if recipe.model.tokenizer:
        source = tokenizer_folder(recipe.model)
        for name in hub.TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)
            if (source / name).exists():
                shutil.copyfile(source / name, folder / name)
    if isinstance(recipe.data.chat_template, str):
        for name in hub.TEMPLATE_FILES:
            (folder / name).unlink(missing_ok=True)
        # `transformers` prefers this file to a template in tokenizer_config.json.
        (folder / "chat_template.jinja").write_text(recipe.data.chat_template, encoding="utf-8")
    if recipe.model.tokenizer or recipe.generation.stop:
        file = folder / "generation_config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        stop_ids = load_chat(recipe.replace(data=Data(chat_template=False))).stop_ids
        config["eos_token_id"] = sorted(stop_ids)
        config.pop("_from_model_config", None)  # with which `transformers` would take config.json's ids again
        file.write_text(json.dumps(config, indent=2) + "\n")


def _check_fit(tokenizer: Any, model: Model) -> None:
    vocabulary = tokenizer.get_vocab()
    needed = max(vocabulary.values()) + 1
    rows = config_of(model).shape.vocab_size
    if needed > rows:
        raise InputError(f"model.tokenizer: {model.tokenizer} has {needed:,} ids, and the model has only {rows:,}.")
    try:
        own = load_tokenizer(_own_folder(model))
    except InputError:  # which is a reason to name another
        return
    added = own.get_added_vocab()  # a chat model may give new names to its base model's spare tokens
    for token, token_id in own.get_vocab().items():
        if token not in added and vocabulary.get(token) != token_id:
            raise InputError(
                f"model.tokenizer: {model.tokenizer} does not give {token!r} the id {token_id}, as the model's own "
                "does, so the model would read other text. To take only its template, use data.chat_template."
            )
