"""The arguments that TRL's `GRPOTrainer` passes: lists, the trainer's state, and two functions to log with."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from nemo_rl_mg.rewards.conventions import Arguments
from nemo_rl_mg.rewards.inputs import RewardInput


@dataclass(frozen=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that mean something here. That class takes seconds to import."""

    global_step: int
    max_steps: int
    epoch: float
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def arguments(samples: list[RewardInput]) -> Arguments:
    logged: list[dict[str, object]] = [{} for _ in samples]

    def log_metric(name: str, value: float) -> None:
        for metrics in logged:
            metrics[name] = value

    def log_extra(column: str, values: Iterable[object]) -> None:
        """Numbers become metrics, and the rest goes to the rewards' log."""
        values = list(values)
        for metrics, value in zip(logged, values, strict=False):
            metrics[column] = value
        if not all(isinstance(value, Real) for value in values):
            print(json.dumps({column: values}, default=str))

    run = samples[0].run
    standard: dict[str, object] = {}
    for column in samples[0].row:
        if column != "prompt":
            standard[column] = [sample.row.get(column) for sample in samples]
    standard["prompts"] = [sample.prompt for sample in samples]
    standard["completions"] = [sample.completion for sample in samples]
    standard["completion_ids"] = [sample.ids.tolist() for sample in samples]
    standard["trainer_state"] = TrainerState(run.steps_done, run.steps, run.epoch)
    standard["log_metric"] = log_metric
    standard["log_extra"] = log_extra
    on_request: dict[str, object] = {
        "ground_truth": [sample.answer for sample in samples],
        "response_without_thinking": [sample.response_without_thinking for sample in samples],
        "finished": [sample.finished for sample in samples],
    }
    return Arguments(standard, on_request, logged=logged)
