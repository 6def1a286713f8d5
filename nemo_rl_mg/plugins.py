"""The user's own code, named as `my_file.py:name` or `my.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl_mg.errors import InputError, nearest


def load(reference: str, key: str) -> Any:
    """`key` is the recipe's key, for messages."""
    place, _, name = reference.rpartition(":")
    if not (place and name):
        raise InputError(f"{key} must be like my_file.py:name or my.module:name, not {reference}.")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{key}: there is no file {place}.")
    try:
        module = _import_file(Path(place).resolve()) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{key}: importing {place} failed{where} with {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise InputError(f"{key}: {place} has no function or class {name}.{nearest(name, vars(module))}")
    return getattr(module, name)


def _import_file(file: Path) -> ModuleType:
    # Not under the file's own name, which may be that of another module, such as math.py.
    name = f"_{file.stem}_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # for the files beside it
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
