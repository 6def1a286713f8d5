"""From a file to the settings that it gives."""

import codecs
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_mg.commands.convert.shell import commands_of
from nemo_rl_mg.commands.convert.unknowns import UNKNOWN, UNSET, explain_mark, mark_in, unset, without_unset
from nemo_rl_mg.commands.convert.values import OVERRIDE, Values, flatten, merge, parse_yaml, with_overrides
from nemo_rl_mg.errors import InputError

MOST_BYTES = 256 << 10
MOST_FILES = 64
TRAINER = re.compile(r"(?:^|[./])(main_\w+|\w+_main|\w*sft_trainer\w*)(?:\.py)?$")
KNOWN_TRAINER = re.compile(r"(verl.trainer.(main_ppo(_sync|_v0)?|sft_trainer(_ray)?)|dapo.(src.)?main_dapo)(\.py)?$")
SETTING = re.compile(r"""["']?(~\w+\.|\+{0,2}(\w+(\.\w+)+|model_engine|engine|optim)=|--config-)""")
YAML_START = re.compile(r"""---|%YAML|\{\s*["']|["']?[\w.]+["']? *:(\s|$)""")
HYDRA_FLAG = re.compile(r"(?P<name>--config-\w+|-c[npd])(?:=(?P<value>.*))?")
# The SFT trainer has the devices that torchrun gives it.
TORCHRUN_FLAG = re.compile(r"--(?P<name>nnodes|nproc[-_]per[-_]node)(?:=(?P<value>.*))?")
SPACE_AND_WORD = re.compile(r"""(\s*)((?:"[^"]*"|'[^']*'|\S)+)""")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"it can't be read as text: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MOST_BYTES or UNKNOWN in text or UNSET in text:
        raise InputError(f"it must be text of at most {MOST_BYTES >> 10} KiB.")
    return re.sub(r"\r\n?", "\n", text)


def is_yaml(text: str) -> bool:
    lines = _lines(text)
    return bool(lines and YAML_START.match(lines[0]))


def nemo_settings(path: Path, inheritors: tuple[Path, ...] = (), read: list[Path] | None = None) -> Values:
    """With what it inherits. `inheritors` are the files that led to this one, and `read` all files read so far."""
    if read is None:
        read = []
    real = Path(os.path.realpath(path))
    read.append(real)
    if real in inheritors:
        raise InputError("the recipes inherit in a circle.")
    if len(read) > MOST_FILES:
        raise InputError(f"it inherits from more than {MOST_FILES} files.")
    own = parse_yaml(read_text(path)) or {}
    if not isinstance(own, dict):
        raise InputError("it must hold keys and values.")
    defaults = own.pop("defaults", None) or []
    if not isinstance(defaults, list):
        defaults = [defaults]
    values: Values = {}
    for name in defaults:
        if not isinstance(name, str) or "\0" in name:
            raise InputError("defaults must be paths, as in NeMo-RL. Of verl, give the script or its overrides.")
        try:
            parent = path.parent / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user)
            values = merge(values, nemo_settings(parent, (*inheritors, real), read))
        except InputError as error:
            raise InputError(f"defaults: {name}: {error}") from error
    for name, section in own.items():
        if isinstance(section, dict) and section.pop("_override_", False):
            values = merge(values, {str(name): None})  # drops what the section inherited
    return merge(values, flatten(own))


def verl_settings(text: str, words: Sequence[str] = ()) -> Values:
    """`words` are the script's own arguments, up to the first that is an override."""
    script_arguments = list(itertools.takewhile(lambda word: not re.match(r"~\w|[^/]*=", word), words))
    flags: Values = {}
    overrides = []
    arguments = iter([*_trainer_arguments(text, script_arguments), *words[len(script_arguments) :]])
    for argument in arguments:
        if flag := HYDRA_FLAG.fullmatch(argument):
            value = flag["value"] or next(arguments, "")
            if flag["name"] in ("--config-name", "-cn"):
                flags["--config-name"] = value.strip("'\"").removesuffix(".yaml")
            continue
        # A mark in a value is an error only if that setting matters, but one in a key always is.
        mark = mark_in(without_unset(argument)) or mark_in(argument)
        if mark and not OVERRIDE.fullmatch(argument):
            raise InputError(f"an argument of the trainer can't be read: {explain_mark(mark)}.")
        # The SFT trainer chooses a group of defaults by the name of the section that they fill.
        if argument.startswith("engine="):
            overrides.append(f"model_{argument}")
        elif not argument.startswith("optim="):
            overrides.append(argument)
    return flags | with_overrides({}, overrides)


def _trainer_arguments(text: str, script_arguments: list[str]) -> list[str]:
    """From a script, or a list of overrides."""
    lines = _lines(text)
    is_list = lines and SETTING.match(lines[0]) and not text.startswith("#!")
    if not is_list:
        return _launch_arguments(commands_of(text, script_arguments))
    if script_arguments:
        raise InputError(f"an override is key=value, not {script_arguments[0]!r:.100}.")
    arguments = []
    for line in lines:
        arguments += _listed_overrides(line)
    return arguments


def _lines(text: str) -> list[str]:
    """Stripped, and without blank lines and comments."""
    return [line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")]


def _listed_overrides(line: str) -> list[str]:
    """A line's overrides. A value may have spaces in it, and may still have the quotes that a shell needed."""
    overrides: list[str] = []
    for space, word in SPACE_AND_WORD.findall(line.removesuffix("\\")):
        if word.startswith(("#", "|", ">", "2>")) or word.strip('"') in ("$@", "${@}"):
            break
        if SETTING.match(word) or not overrides or overrides[-1] == "--config-name":
            overrides.append(word)
        else:
            overrides[-1] += space + word
    return [_unquoted(override) for override in overrides]


def _unquoted(override: str) -> str:
    """As a shell would have passed it on."""
    # 'a.b=1' becomes a.b=1.
    override = re.sub(r"""^(["'])(.*)\1$""", r"\2", override)
    # a.b="[1, 2]" becomes a.b=[1, 2], and so for a mapping or a number.
    override = re.sub(r"""^([^=]*=)(["'])([\[{].*[\]}]|[-\d.e]+)\2$""", r"\1\3", override)
    if override.endswith("'"):  # nothing expands within single quotes
        return override
    override = re.sub(r"\$HOME\b|\$\{HOME\}", "~", override)
    return re.sub(r"\$([A-Za-z_]\w*)", lambda variable: unset(variable[1]), override)


def _launch_arguments(commands: list[list[str]]) -> list[str]:
    """The trainer's arguments, whatever wraps it."""
    launches = []
    for words in commands:
        if SETTING.match(words[0]):
            key = words[0].partition("=")[0]
            raise InputError(f"{key} is not part of the launch. The line before it must end in a backslash.")
        index = _index_of_trainer(words)
        if index is None:
            continue
        trainer, *arguments = words[index:]
        if not KNOWN_TRAINER.search(trainer):
            raise InputError(f"it starts {trainer}. Only verl's main_ppo and sft_trainer, and main_dapo, convert.")
        if "sft_trainer" in trainer:
            arguments = _torchrun_overrides(words[:index]) + arguments
        launches.append([argument for argument in arguments if without_unset(argument).strip()])
    if not launches:
        raise InputError(
            "it is neither a NeMo-RL recipe, a list of verl overrides, nor a script that reaches "
            "verl.trainer.main_ppo or sft_trainer. If the script needs arguments, give them after it."
        )
    if any(launch != launches[0] for launch in launches):
        raise InputError(f"it may start {len(launches)} runs, and a recipe is one. Leave one in it.")
    return launches[0]


def _torchrun_overrides(launcher: list[str]) -> list[str]:
    overrides = []
    words = iter(launcher)
    for word in words:
        if flag := TORCHRUN_FLAG.fullmatch(word):
            key = "trainer.nnodes" if flag["name"] == "nnodes" else "trainer.n_gpus_per_node"
            overrides.append(f"{key}={flag['value'] or next(words, '')}")
    return overrides


def _index_of_trainer(words: list[str]) -> int | None:
    """Of the first word that names a trainer's module or file, and comes after Python."""
    is_after_python = False
    for index, word in enumerate(words):
        if is_after_python and TRAINER.search(word):
            return index
        if "python" in word.lower() or word in ("-m", "torchrun"):
            is_after_python = True
    return None
