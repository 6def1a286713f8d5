"""The text of a chat template that a recipe names by its file."""

import json
from pathlib import Path

from nemo_rl_mg.config.yaml_text import MOST_CHARACTERS
from nemo_rl_mg.errors import InputError

LARGEST_JSON_BYTES = 1 << 26  # a tokenizer_config.json lists every added token


def template_text(written: str) -> str:
    """`written` is Jinja, or the name of a file of that, or of a JSON file with the key `chat_template`."""
    if is_jinja(written):
        return written
    path = Path(written)
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_JSON_BYTES)
        # As `transformers` reads a template's file: with any line ends as \n.
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"data.chat_template must be true, false, Jinja text or a file of that. {written:.200} can't be read: "
            f"{getattr(error, 'strerror', error)}. To take a template from another model, name that in model.tokenizer."
        ) from None
    if not isinstance(template, str) or not is_jinja(template):
        raise InputError(f"data.chat_template: {path} has no Jinja template.")
    if len(template) > MOST_CHARACTERS // 2:  # it goes into the run's recipe.yaml, which must load again
        raise InputError(f"data.chat_template: {path} may have at most {MOST_CHARACTERS // 2:,} characters.")
    return template


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
