"""slime's arguments, by position: its options, and a `Sample` or a group's list of them."""

import copy
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nemo_rl_mg.rewards.conventions import Arguments
from nemo_rl_mg.rewards.inputs import RewardInput

TYPES_MODULE = "slime.utils.types"
STAND_INS = Path(__file__).with_name("stand_ins")


@dataclass
class Sample:
    """Where slime is not installed, this is what a reward's file imports from `slime.utils.types`."""

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    prompt: object = ""
    response: str = ""
    label: object = None
    metadata: Any = field(default_factory=dict)
    status: Status = Status.PENDING
    tokens: list[int] = field(default_factory=list)  # the prompt's and the response's
    response_length: int = 0
    loss_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None
    group_index: int | None = None
    index: int | None = None
    reward: float | None = None
    remove_sample: bool = False
    # These stay empty.
    multimodal_inputs: dict[str, Any] | None = None
    train_metadata: dict[str, Any] | None = None
    session_id: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"status": self.status.value}

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)


class _Options(SimpleNamespace):
    def __getattr__(self, name: str) -> object:
        raise AttributeError(f"args has no {name}. Set it in this reward's options.")


def make_importable() -> None:
    """Before the function's file is imported. The path, unlike `sys.modules`, reaches the processes that it spawns."""
    if importlib.util.find_spec("slime") is None:
        sys.path.append(str(STAND_INS))


def arguments(samples: list[RewardInput], options: dict[str, Any], as_list: bool) -> Arguments:
    run = samples[0].run
    of_the_run = {
        "hf_checkpoint": run.model,
        "num_rollout": run.steps,
        "rollout_max_response_len": run.max_new_tokens,
        "n_samples_per_prompt": run.samples_per_prompt,
        "group_rm": as_list,
        "reward_key": None,
        "rm_type": None,
        "custom_rm_path": None,  # so that slime's own `async_rm` goes by `rm_type`
    }
    converted = [_sample(sample) for sample in samples]
    return Arguments({}, {}, positional=(_Options(**of_the_run | options), converted if as_list else converted[0]))


def read_results(calls: list[Arguments], results: list[object], options: dict[str, Any]) -> list[object]:
    """The option `reward_key` says which of a mapping's values is the reward, and `remove_sample` leaves one out."""
    samples: list[object] = []
    for call in calls:
        given = call.positional[1]
        samples += given if isinstance(given, list) else [given]
    key = options.get("reward_key")
    read: list[object] = []
    for sample, result in zip(samples, results, strict=True):
        if getattr(sample, "remove_sample", False):  # an early slime's class lacks it
            read.append(None)
        elif key and isinstance(result, Mapping):
            read.append({**result, "score": result[key]})
        else:
            read.append(result)
    return read


def _sample(given: RewardInput) -> Sample:
    # A function that has imported the class compares with it, and with its statuses.
    sample_class = sys.modules[TYPES_MODULE].Sample if TYPES_MODULE in sys.modules else Sample
    sample: Sample = sample_class()
    sample.prompt = given.prompt
    sample.response = given.response
    sample.label = given.answer
    sample.metadata = copy.deepcopy(given.row.get("metadata") or given.row.get("extra_info") or {})
    sample.status = sample_class.Status.COMPLETED if given.finished else sample_class.Status.TRUNCATED
    sample.tokens = given.ids.tolist()
    sample.response_length = len(given.ids)

    trajectory = given.trajectory
    if trajectory:
        sample.prompt = trajectory.prompt_text
        sample.response = trajectory.reply_with_markup
        sample.tokens = trajectory.prompt_ids.tolist() + sample.tokens
        sample.loss_mask = trajectory.is_sampled.astype(int).tolist()
        logprobs = iter(trajectory.logprobs.tolist())
        sample.rollout_log_probs = [next(logprobs) if is_sampled else 0.0 for is_sampled in trajectory.is_sampled]
        sample.group_index = trajectory.group
        sample.index = trajectory.group * given.run.samples_per_prompt + trajectory.index
        sample.reward = trajectory.reward
    return sample
