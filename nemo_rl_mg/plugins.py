"""The user's own code, named as `my_file.py:name` or `my.module:name`.

A file is not imported under its own name, which may be that of another module, such as math.py. It becomes a submodule
of this one, with its path in its name. So a process that the user's code spawns can import it, to unpickle a function.
"""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from nemo_rl_mg.errors import InputError, nearest

__path__: list[str] = []  # only a package may have submodules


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
    digest = hashlib.sha256(file.read_bytes()).hexdigest()[:8]  # so that a file which has changed is read again
    path = quote(str(file)).replace(".", "%2E")  # a dot would part the name
    return importlib.import_module(f"{__name__}.{digest}:{path}")


class _FileFinder:
    """Finds the modules that `_import_file` names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, own_name = name.rpartition(".")
        _, has_path, quoted = own_name.partition(":")
        if package != __name__ or not has_path:
            return None
        file = Path(unquote(quoted))
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # for the files beside it
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_FileFinder())
