"""TensorBoard, W&B and MLflow. They work in threads of their own, so one that fails or hangs never stops a run."""

import importlib.util
import logging
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from nemo_rl_mg import files
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.errors import InputError, nearest

log = logging.getLogger(__name__)

Writer = Callable[[int, dict[str, float]], None]  # of a step's metrics

CLOSING_SECONDS = 60
MLFLOW_OPTIONS = ("tracking_uri", "experiment_name", "run_name", "tags")


def check_trackers(recipe: ResolvedRecipe) -> None:
    for name in ("wandb", "mlflow"):
        if getattr(recipe.tracking, name) is not None and importlib.util.find_spec(name) is None:
            raise InputError(f"tracking.{name} needs the extra: pip install 'nemo-rl-mg[{name}]'")
    for key in recipe.tracking.mlflow or {}:
        if key not in MLFLOW_OPTIONS:
            raise InputError(f"tracking.mlflow.{key} is not a key.{nearest(key, MLFLOW_OPTIONS)}")


class StepMetrics(NamedTuple):
    step: int
    metrics: dict[str, float]


class TrackerThread:
    """Opens a tracker, writes what is put in its queue until None comes, and closes it."""

    def __init__(self, name: str, tracker: AbstractContextManager[Writer]) -> None:
        self._name = name
        self._tracker = tracker
        self._queue: queue.SimpleQueue[StepMetrics | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, item: StepMetrics) -> None:
        self._queue.put(item)

    def close(self, deadline: float) -> None:
        self._queue.put(None)
        self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        try:
            with self._tracker as write:
                self._write_until_closed(write)
        except Exception as error:
            log.warning("%s failed, and the run goes on without it: %s", self._name, error)

    def _write_until_closed(self, write: Writer) -> None:
        while True:
            item = self._queue.get()
            if item is None:
                return
            try:
                write(item.step, item.metrics)
            except Exception as error:
                log.warning("%s lost step %d: %s", self._name, item.step, error)


class Trackers:
    def __init__(self, recipe: ResolvedRecipe) -> None:
        self._threads: list[TrackerThread] = []
        if recipe.tracking.tensorboard:
            self._threads.append(TrackerThread("tensorboard", _tensorboard(recipe)))
        # An empty mapping turns these on, with no options.
        if recipe.tracking.wandb is not None:
            self._threads.append(TrackerThread("wandb", _wandb(recipe)))
        if recipe.tracking.mlflow is not None:
            self._threads.append(TrackerThread("mlflow", _mlflow(recipe)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.close(deadline)

    def send(self, step: int, metrics: dict[str, float]) -> None:
        for thread in self._threads:
            thread.send(StepMetrics(step, metrics))


@contextmanager
def _tensorboard(recipe: ResolvedRecipe) -> Iterator[Writer]:
    from tensorboardX import SummaryWriter

    folder = Path(recipe.output.dir, "tensorboard")
    with files.writing(folder), SummaryWriter(str(folder)) as writer:

        def write(step: int, metrics: dict[str, float]) -> None:
            with files.writing(folder):
                for name, value in metrics.items():
                    writer.add_scalar(name, value, step)
                writer.flush()

        yield write


@contextmanager
def _wandb(recipe: ResolvedRecipe) -> Iterator[Writer]:
    import wandb

    folder = Path(recipe.output.dir)
    id_file = folder / "wandb-id"  # so that a resumed run goes on in the same place
    options: dict[str, Any] = {
        "name": folder.name,
        "dir": folder,
        "config": recipe.model_dump(),
        "resume": "allow",
        "settings": {"silent": True, "console": "off"},
    }
    if id_file.exists():
        options["id"] = id_file.read_text()
    options |= recipe.tracking.wandb or {}
    run = wandb.init(**options)

    def write(step: int, metrics: dict[str, float]) -> None:
        run.log({"step": step, **metrics})

    try:
        files.write_text(id_file, run.id)
        run.define_metric("*", step_metric="step")  # W&B's own step can't go back, as a resumed run's does
        yield write
    finally:
        run.finish()


@contextmanager
def _mlflow(recipe: ResolvedRecipe) -> Iterator[Writer]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    folder = Path(recipe.output.dir)
    options = recipe.tracking.mlflow or {}
    client = MlflowClient(options.get("tracking_uri"))
    id_file = folder / "mlflow-id"  # so that a resumed run goes on in the same place
    if not id_file.exists():
        experiment_name = options.get("experiment_name", "nemo-rl-mg")
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        run = client.create_run(experiment_id, tags=options.get("tags"), run_name=options.get("run_name", folder.name))
        files.write_text(id_file, run.info.run_id)
    run_id = id_file.read_text()

    def write(step: int, metrics: dict[str, float]) -> None:
        renamed = {_mlflow_name(name): value for name, value in metrics.items()}
        timestamp_ms = int(time.time() * 1000)
        client.log_batch(run_id, [Metric(name, value, timestamp_ms, step) for name, value in renamed.items()])

    try:
        yield write
    finally:
        client.set_terminated(run_id)


def _mlflow_name(metric: str) -> str:
    """MLflow allows few characters in a name: pass@4 becomes pass_at_4."""
    return re.sub(r"[^\w./ -]", "_", metric.replace("@", "_at_"))
