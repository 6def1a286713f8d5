"""TensorBoard, W&B and MLflow. They work in threads of their own, so one that fails or hangs never stops a run."""

import importlib.util
import logging
import queue
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from nemo_rl_mg.config import Recipe
from nemo_rl_mg.errors import InputError, nearest

log = logging.getLogger(__name__)

Tracker = Generator[Callable[[int, dict[str, float]], object]]  # gives its function, and cleans up when closed
CLOSING_SECONDS = 60
MLFLOW_OPTIONS = ("tracking_uri", "experiment_name", "run_name", "tags")


def check_trackers(recipe: Recipe) -> None:
    for name in ("wandb", "mlflow"):
        if getattr(recipe.tracking, name) is not None and importlib.util.find_spec(name) is None:
            raise InputError(f"tracking.{name} needs the extra: pip install 'nemo-rl-mg[{name}]'")
    for key in recipe.tracking.mlflow or {}:
        if key not in MLFLOW_OPTIONS:
            raise InputError(f"tracking.mlflow.{key} is not a key.{nearest(key, MLFLOW_OPTIONS)}")


class Trackers:
    def __init__(self, recipe: Recipe) -> None:
        self._queues: dict[threading.Thread, queue.SimpleQueue[tuple[int, dict[str, float]] | None]] = {}
        for name, make in {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}.items():
            if getattr(recipe.tracking, name) not in (None, False):
                thread = threading.Thread(target=self._serve, args=(name, make(recipe)), daemon=True)
                self._queues[thread] = queue.SimpleQueue()
                thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread, waiting in self._queues.items():
            waiting.put(None)
            thread.join(max(0, deadline - time.monotonic()))

    def send(self, step: int, metrics: dict[str, float]) -> None:
        for waiting in self._queues.values():
            waiting.put((step, metrics))

    def _serve(self, name: str, tracker: Tracker) -> None:
        try:
            with closing(tracker):
                write = next(tracker)
                for step, metrics in iter(self._queues[threading.current_thread()].get, None):
                    try:
                        write(step, metrics)
                    except Exception as error:
                        log.warning("%s lost step %d: %s", name, step, error)
        except Exception as error:
            log.warning("%s failed, and the run goes on without it: %s", name, error)


def _tensorboard(recipe: Recipe) -> Tracker:
    from tensorboardX import SummaryWriter

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(Path(recipe.output.dir, "tensorboard"))) as writer:
        yield write


def _wandb(recipe: Recipe) -> Tracker:
    import wandb

    folder = Path(recipe.output.dir)
    kept = folder / "wandb-id"  # so that a resumed run goes on in the same place
    options: dict[str, Any] = {"name": folder.name, "dir": folder, "config": recipe.model_dump(), "resume": "allow"}
    options |= {"id": kept.read_text()} if kept.exists() else {}
    options["settings"] = {"silent": True, "console": "off"}
    options |= recipe.tracking.wandb or {}
    run = wandb.init(**options)
    try:
        kept.write_text(run.id)
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
    finally:
        run.finish()


def _mlflow(recipe: Recipe) -> Tracker:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    folder, options = Path(recipe.output.dir), recipe.tracking.mlflow or {}
    client, kept = MlflowClient(options.get("tracking_uri")), folder / "mlflow-id"
    if not kept.exists():
        name = options.get("experiment_name", "nemo-rl-mg")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        run = client.create_run(experiment, tags=options.get("tags"), run_name=options.get("run_name", folder.name))
        kept.write_text(run.info.run_id)

    def write(step: int, metrics: dict[str, float]) -> None:
        allowed = {re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")): value for name, value in metrics.items()}
        now = int(time.time() * 1000)
        client.log_batch(kept.read_text(), [Metric(name, value, now, step) for name, value in allowed.items()])

    try:
        yield write
    finally:
        client.set_terminated(kept.read_text())
