import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.tracking.trackers import Trackers


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (settings | {"MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


def track(folder, steps, **tracking):
    recipe = load_recipe({"model": {"name": "a/b"}, "output": {"dir": str(folder)}, "tracking": tracking})
    with Trackers(recipe) as trackers:
        for step in steps:
            trackers.send(step, {"validation/pass@4": step / 2})


def tensorboard_values(folder):
    """A record is its size in 8 bytes, a checksum in 4, the event, and another checksum in 4."""
    data = next((folder / "tensorboard").iterdir()).read_bytes()
    values = []
    while data:
        (size,) = struct.unpack("Q", data[:8])
        values += [value.simple_value for value in Event.FromString(data[12 : 12 + size]).summary.value]
        data = data[16 + size :]
    return values


def test_a_failing_tracker_stops_neither_the_run_nor_the_others(tmp_path, caplog):
    track(tmp_path, [1, 2], tensorboard=True, mlflow={"tracking_uri": "unknown://x"}, wandb={"no_such_option": 1})
    assert tensorboard_values(tmp_path) == [0.5, 1]
    assert sum("the run goes on without it" in message for message in caplog.messages) == 2


def test_mlflow_gets_one_run_across_a_resume(tmp_path):
    from mlflow import MlflowClient

    uri = (tmp_path / "mlruns").as_uri()
    for steps in ([1], [2]):
        track(tmp_path, steps, mlflow={"tracking_uri": uri})
    history = MlflowClient(uri).get_metric_history((tmp_path / "mlflow-id").read_text(), "validation/pass_at_4")
    assert [(metric.step, metric.value) for metric in history] == [(1, 0.5), (2, 1)]


def test_wandb_gets_the_metrics(tmp_path):
    import wandb

    track(tmp_path, [1], wandb={"project": "test"})
    wandb.teardown()
    assert b"validation/pass@4" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
