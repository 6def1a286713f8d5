"""From a file to the settings that it gives."""

import codecs
import os
import re
from pathlib import Path

from nemo_rl_mg.commands.convert.shell import commands_of
from nemo_rl_mg.commands.convert.unknowns import explain_mark, mark_in, unset, without_unset
from nemo_rl_mg.commands.convert.values import OVERRIDE, Values, flatten, merge, parse_yaml, with_overrides
from nemo_rl_mg.errors import InputError

MOST_BYTES = 256 << 10
MOST_FILES = 64
TRAINER = re.compile(r"(?:^|[./])(main_\w+|\w+_main)(?:\.py)?$")
KNOWN_TRAINER = re.compile(r"(verl.trainer.main_ppo(_sync)?|dapo.(src.)?main_dapo)(\.py)?$")
SETTING = re.compile(r"""["']?(~\w+\.|\+{0,2}(\w+(\.\w+)+|model_engine)=|--config-)""")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"it can't be read as text: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MOST_BYTES or re.search("[\0\1]", text):
        raise InputError(f"it must be text of at most {MOST_BYTES >> 10} KiB.")
    return re.sub(r"\r\n?", "\n", text)


def is_yaml(text: str) -> bool:
    return bool(re.match(r"""---|%YAML|\{\s*["']|["']?[\w.]+["']? *:(\s|$)""", next(iter(_lines(text)), "")))


def nemo_settings(path: Path, inheritors: tuple[Path, ...] = (), read: list[Path] | None = None) -> Values:
    read = [] if read is None else read
    read.append(real := Path(os.path.realpath(path)))
    if real in inheritors:
        raise InputError("the recipes inherit in a circle.")
    if len(read) > MOST_FILES:
        raise InputError(f"it inherits from more than {MOST_FILES} files.")
    own = parse_yaml(read_text(path)) or {}
    if not isinstance(own, dict):
        raise InputError("it must hold keys and values.")
    defaults, values = own.pop("defaults", None) or [], Values()
    for name in defaults if isinstance(defaults, list) else [defaults]:
        if not isinstance(name, str) or "\0" in name:
            raise InputError("defaults must be paths, as in NeMo-RL. Of verl, give the script or its overrides.")
        try:
            parent = path.parent / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user)
            values = merge(values, nemo_settings(parent, (*inheritors, real), read))
        except InputError as error:
            raise InputError(f"defaults: {name}: {error}") from error
    for name, section in own.items():
        if isinstance(section, dict) and section.pop("_override_", False):
            values = merge(values, {str(name): None})
    return merge(values, flatten(own))


def verl_settings(text: str) -> Values:
    lines = _lines(text)
    is_list = lines and SETTING.match(lines[0]) and not text.startswith("#!")
    words = [word for line in lines for word in _listed(line)] if is_list else _launch(commands_of(text))
    flags, overrides, rest = Values(), [], iter(words)
    for word in rest:
        if flag := re.fullmatch(r"(--config-\w+|-c[npd])(?:=(.*))?", word):
            value = flag[2] or next(rest, "")
            if flag[1] in ("--config-name", "-cn"):
                flags["--config-name"] = value.strip("'\"").removesuffix(".yaml")
        elif (mark := mark_in(without_unset(word)) or mark_in(word)) and not OVERRIDE.fullmatch(word):
            raise InputError(f"an argument of the trainer can't be read: {explain_mark(mark)}.")
        else:
            overrides.append(word)
    return flags | with_overrides({}, overrides)


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")]


def _listed(line: str) -> list[str]:
    """A line's overrides. A value may have spaces in it, and may still have the quotes that a shell needed."""
    overrides: list[str] = []
    for space, word in re.findall(r"""(\s*)((?:"[^"]*"|'[^']*'|\S)+)""", line.removesuffix("\\")):
        if word.startswith(("#", "|", ">", "2>")) or word.strip('"') in ("$@", "${@}"):
            break
        if SETTING.match(word) or not overrides or overrides[-1] == "--config-name":
            overrides.append(word)
        else:
            overrides[-1] += space + word
    return [_unquoted(override) for override in overrides]


def _unquoted(override: str) -> str:
    override = re.sub(r"""^(["'])(.*)\1$""", r"\2", override)
    override = re.sub(r"""^([^=]*=)(["'])([\[{].*[\]}]|[-\d.e]+)\2$""", r"\1\3", override)
    if override.endswith("'"):
        return override
    return re.sub(r"\$([A-Za-z_]\w*)", lambda found: unset(found[1]), re.sub(r"\$HOME\b|\$\{HOME\}", "~", override))


def _launch(commands: list[list[str]]) -> list[str]:
    """The trainer's arguments, whatever wraps it."""
    launches = []
    for words in commands:
        if SETTING.match(words[0]):
            key = words[0].partition("=")[0]
            raise InputError(f"{key} is not part of the launch. The line before it must end in a backslash.")
        for at, word in enumerate(words[1:], 1):
            if TRAINER.search(word) and any("python" in each.lower() or each == "-m" for each in words[:at]):
                if not KNOWN_TRAINER.search(word):
                    raise InputError(f"it starts {word}. Only verl.trainer.main_ppo and DAPO's main_dapo convert.")
                launches.append([word for word in words[at + 1 :] if without_unset(word).strip()])
                break
    if not launches:
        raise InputError(
            "it is neither a NeMo-RL recipe, a list of verl overrides, nor a script that reaches "
            "`python3 -m verl.trainer.main_ppo`."
        )
    if any(launch != launches[0] for launch in launches):
        raise InputError(f"it may start {len(launches)} runs, and a recipe is one. Leave one in it.")
    return launches[0]
