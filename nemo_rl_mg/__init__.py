"""A Megatron-native GRPO trainer. Names load on first use, so importing the package costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which can't follow `__getattr__`
    from nemo_rl_mg import kernels, rewards
    from nemo_rl_mg.batch import Batch
    from nemo_rl_mg.config import load_recipe
    from nemo_rl_mg.errors import InputError, RunError, StoppedEarly
    from nemo_rl_mg.generator import Generator
    from nemo_rl_mg.policy.handle import Policy
    from nemo_rl_mg.rollout.environment import Feedback, Reply
    from nemo_rl_mg.trainer import train

__all__ = [
    "Batch",
    "Feedback",
    "Generator",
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
    "Generator": "generator",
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
