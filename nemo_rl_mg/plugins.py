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
    """The function or class, of whatever signature. `key` is the recipe's key, for messages."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"{key} must be like my_file.py:name or my.module:name, not {reference}.")
    module = _import(source, key)
    if not callable(getattr(module, name, None)):
        raise InputError(f"{key}: {source} has no function or class {name}.{nearest(name, vars(module))}")
    return getattr(module, name)


def _import(source: str, key: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"{key}: there is no file {source}.")
    try:
        if is_file:
            return _import_file(Path(source).resolve())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own_lines = [frame.lineno for frame in frames if frame.filename == source]
        where = f" at line {own_lines[-1]}" if own_lines else ""
        raise InputError(f"{key}: importing {source} failed{where} with {type(error).__name__}: {error}") from error


def _import_file(file: Path) -> ModuleType:
    # Not under the file's own name, which may be that of another module, such as math.py.
    digest = hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()
    name = f"_{file.stem}_{digest[:8]}"
    if name in sys.modules:
        return sys.modules[name]

    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the files beside it
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # before it runs, since a dataclass looks its own module up there
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]
