"""A Megatron-native GRPO trainer. Names load on first use, so importing the package costs nothing."""

import importlib
from typing import Any

__all__ = [
    "Batch",
    "Feedback",
    "InputError",
    "Policy",
    "Reply",
    "RunError",
    "StoppedEarly",
    "kernels",
    "load_recipe",
    "rewards",
    "train",
]

_HOMES = {
    "Batch": "batch",
    "Feedback": "rollout.environment",
    "Reply": "rollout.environment",
    "InputError": "errors",
    "Policy": "policy.handle",
    "RunError": "errors",
    "StoppedEarly": "errors",
    "load_recipe": "config",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
