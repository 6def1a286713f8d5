"""NeMo-RL's named data sets and prompt files."""

import os
from pathlib import Path
from typing import NamedTuple

from nemo_rl_mg.commands.convert.features import ONLY_TEXT
from nemo_rl_mg.commands.convert.reading import read_text
from nemo_rl_mg.commands.convert.source import Source
from nemo_rl_mg.commands.convert.values import flatten, under
from nemo_rl_mg.errors import InputError


class DataSet(NamedTuple):
    name: str
    split: str
    prompt: str | None = None  # columns
    answer: str | None = None


DATA_SETS = {
    "OpenMathInstruct-2": DataSet("nvidia/OpenMathInstruct-2", "train_1M"),
    "DeepScaler": DataSet("agentica-org/DeepScaleR-Preview-Dataset", "train"),
    "DAPOMath17K": DataSet("BytedTsinghua-SIA/DAPO-Math-17k", "train"),
    "DAPOMathAIME2024": DataSet("BytedTsinghua-SIA/AIME-2024", "train"),
    "AIME2024": DataSet("HuggingFaceH4/aime_2024", "train"),
    "gsm8k": DataSet("openai/gsm8k:main", "train"),
    "ResponseDataset": DataSet("", "", "input", "output"),
}
SFT_DATA_SETS = {
    "OpenMathInstruct-2": DataSet("nvidia/OpenMathInstruct-2", "train_1M", "problem", "expected_answer"),
    "tulu3_sft_mixture": DataSet("allenai/tulu-3-sft-mixture", "train", "messages"),
    "openai_format": DataSet("", "", "messages"),
    "ResponseDataset": DATA_SETS["ResponseDataset"],
}
MULTIMODAL_DATA_SETS = ("clevr-cogent", "clevr_cogent", "geometry3k", "refcoco")
ROWS = {"nvidia/OpenMathInstruct-2@train_1M": 1_000_000, "BytedTsinghua-SIA/DAPO-Math-17k@train": 1_791_700}
USUAL_PROMPT_FILE = "examples/prompts/cot.txt"
PASSTHROUGH_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
STAND_IN = "{prompt}\n\nReason step by step, and put your final answer in \\boxed{}."


def translate(source: Source, file: Path, is_sft: bool) -> int | None:
    """Gives the number of rows to train on, where that is known."""
    train = _entries(source, "data.train")
    validation = _entries(source, "data.validation")
    if not train:
        source.refuse("data.train", "it is required")
        return None
    shared: dict[str, str | None] = {}  # the first data set's settings, which the others must have too
    for role, entries in (("train", train), ("validation", validation)):
        names = [_data_set(source, entry, shared, is_sft) for entry in entries]
        key = f"data.{role}"
        if len(names) == 1:
            source.set(key, names[0], origin=key)
        else:
            source.set(key, names or None, origin=key)
    source.set("data.prompt_column", shared["input_key"])
    source.set("data.completion_column" if is_sft else "data.answer_column", shared["output_key"])
    source.set("data.prompt_template", _template(source, _key(source, train[0], "prompt_file"), file))
    source.set("data.system_prompt", _prompt_file(source, _key(source, train[0], "system_prompt_file"), file))
    if shared["system_prompt"]:
        source.set("data.system_prompt", shared["system_prompt"])
    _chat_template(source, file)
    if not is_sft:
        source.notes.append(
            "The reward is our `math`, 1 or 0. It finds and compares the final answer in its own way, so a few grades "
            "may differ."
        )
    source.notes.append("A row that is too long is replaced by another, not masked.")
    held_out = max(source.number(_key(source, entry, "split_validation_size")) for entry in train)
    if held_out:
        source.notes.append("No rows are split off for validation. Put held-out prompts in data.validation.")
    if validation:
        _validation(source, is_sft)
    rows = ROWS.get(str(source.ours["data.train"]))
    if rows is None:
        return None
    if held_out < 1:  # a share of the rows, and otherwise their number
        return round(rows * (1 - held_out))
    return round(rows - held_out)


def _entries(source: Source, key: str) -> list[str]:
    """A list of data sets becomes numbered sections."""
    listed = source.given.get(key)
    if not isinstance(listed, list):
        return [key] if under(source.given, key) else []
    del source.given[key]
    source.given |= flatten(dict(enumerate(listed)), key)
    return [f"{key}.{number}" for number in range(len(listed))]


def _key(source: Source, entry: str, name: str) -> str:
    """The data set's own setting, or else the default for all."""
    return f"{entry}.{name}" if f"{entry}.{name}" in source.given else f"data.default.{name}"


def _data_set(source: Source, entry: str, shared: dict[str, str | None], is_sft: bool) -> str:
    name_key = _key(source, entry, "dataset_name")
    if source.peek(name_key) in MULTIMODAL_DATA_SETS:
        source.refuse(name_key, f"this data set has images, and {ONLY_TEXT}")
    known = source.choice(name_key, SFT_DATA_SETS if is_sft else DATA_SETS)
    for name, default in (
        ("input_key", source.text(_key(source, entry, "chat_key")) or known.prompt),
        ("system_prompt", None),
        ("output_key", known.answer),
        ("prompt_file", None),
        ("system_prompt_file", None),
    ):
        value = source.text(_key(source, entry, name), default) or None
        if shared.setdefault(name, value) != value:
            source.refuse(f"{entry}.{name}", "all data sets are read in one way here", shared[name])
    path_key = _key(source, entry, "data_path")
    name = known.name or source.text(path_key)
    if not name:
        source.refuse(path_key, "it is required")
    split = source.text(_key(source, entry, "split")) or known.split
    subset = source.text(_key(source, entry, "subset"))
    if name.endswith((".json", ".jsonl", ".parquet", ".csv")):
        return name
    if subset:
        name = f"{name}:{subset}"
    return f"{name}@{split or 'train'}"


def _chat_template(source: Source, file: Path) -> None:
    key = "policy.tokenizer.chat_template"
    template = source.text(key)
    if key in source.given and source.given[key] is None:
        source.set("data.chat_template", PASSTHROUGH_TEMPLATE, key)
    elif template.endswith(".jinja"):
        source.set("data.chat_template", _prompt_file(source, key, file) or True, key)
    elif template.lower() not in ("", "default"):
        source.set("data.chat_template", template, key)
    for name in under(source.given, f"{key}_kwargs"):
        source.carry(f"{key}_kwargs.{name}", f"data.chat_template_options.{name}")


def _template(source: Source, key: str, file: Path) -> str | None:
    if source.text(key) == USUAL_PROMPT_FILE and not _find(USUAL_PROMPT_FILE, file):
        source.notes.append(
            f"{USUAL_PROMPT_FILE} was not found, so data.prompt_template asks for the same in other words. Convert "
            "the recipe inside its NeMo-RL checkout to get the exact ones."
        )
        return STAND_IN
    text = _prompt_file(source, key, file)
    if text is None:
        return None
    parts = _split_at_placeholders(text)
    if len(parts) < 2:
        source.refuse(key, "the file must have {} in it, where the problem goes")
    return "{prompt}".join(parts)


def _split_at_placeholders(template: str) -> list[str]:
    """Of a format string: `a {{b}} {} c` gives `a {b} ` and ` c`."""
    # Doubled braces are set aside as two characters that no text that was read has.
    template = template.replace("{{", "\0").replace("}}", "\1")
    parts = template.replace("{0}", "{}").split("{}")
    return [part.replace("\0", "{").replace("\1", "}") for part in parts]


def _prompt_file(source: Source, key: str, file: Path) -> str | None:
    name = source.text(key)
    if not name:
        return None
    try:
        return read_text(_find(name, file) or Path(name))
    except InputError as error:
        source.refuse(key, str(error).removesuffix("."), None)
        return None


def _find(name: str, file: Path) -> Path | None:
    """NeMo-RL runs at the top of its checkout, which is some folder above the recipe."""
    for folder in (Path(), *file.absolute().parents):
        if os.path.isfile(folder / name):  # noqa: PTH113 (pathlib raises on a long name)
            return folder / name
    return None


def _validation(source: Source, is_sft: bool) -> None:
    period = source.number("grpo.val_period")
    source.set("validation.every", period if period > 0 else source.count("grpo.max_num_steps"), "grpo.val_period")
    if not is_sft:
        source.carry("grpo.val_num_generations_per_prompt", "validation.samples_per_prompt")
        for name in ("temperature", "top_p", "top_k"):
            source.carry(f"policy.generation.val_{name}", f"validation.{name}")
    source.notes.append("Each validation takes every prompt once. There is also one at the start and one at the end.")
