"""Lets the simulation act on a package when that is imported, without importing it in every process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Context = Callable[[], AbstractContextManager[None]]


def around_import(name: str, context: Context) -> Any:
    """For `sys.meta_path`. The module's own code runs inside the context."""

    class Finder(MetaPathFinder):
        def find_spec(self, wanted: str, path: Any, target: object = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(wanted, path) if wanted == name else None
            if spec is not None:
                spec.loader.exec_module = context()(spec.loader.exec_module)  # type: ignore[operator]
            return spec

    return Finder()


def instead_of(name: str, contents: Callable[[], dict[str, Any]]) -> Any:
    """For `sys.meta_path`. The module has these names, and none of its own code."""

    class Finder(MetaPathFinder, Loader):
        def find_spec(self, wanted: str, path: object, target: object = None) -> ModuleSpec | None:
            return ModuleSpec(name, self, is_package=True) if wanted == name else None

        def exec_module(self, module: ModuleType) -> None:
            vars(module).update(contents())

    return Finder()
