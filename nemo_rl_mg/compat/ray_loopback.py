"""Starts Ray so that it tries no address outside its cluster."""

import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nemo_rl_mg.processes import job_signals_blocked

REAL_HOME = "NEMO_RL_MG_HOME"  # from which a worker gets it back
# Despite its name, this keeps Ray on loopback. Otherwise it finds its address by way of a public DNS server's.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def daemon_environment(scratch: Path) -> dict[str, str]:
    """Without this file in its HOME, Ray asks the clouds' metadata addresses where it is, statistics on or off."""
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").symlink_to(Path.home() / ".ray")
    return {
        REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise follow HOME
        "RAY_worker_niceness": "0",  # at Ray's 15, any other job all but stops a worker
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextmanager
def on_loopback() -> Iterator[None]:
    from ray._private import ray_constants  # which has already read the variable

    with patch.dict(os.environ, LOOPBACK), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def start(scratch: Path, **options: Any) -> None:
    """Start a Ray of our own."""
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    tokens = AuthenticationTokenLoader.instance()
    if not tokens.has_token(ignore_auth_mode=True):  # Ray would leave a new one in the user's HOME
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
        tokens.reset_cache()
    with on_loopback(), patch.dict(os.environ, daemon_environment(scratch)), job_signals_blocked():
        ray.init("local", include_dashboard=False, _temp_dir=str(scratch), **options)
    _shut_down_without_sigterm()


def _shut_down_without_sigterm() -> None:
    """The daemons don't get it, and `ray.shutdown` would wait a second for each before it kills them."""
    from ray._private import worker

    node: Any = worker._global_node
    kill = node.kill_all_processes
    node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})
