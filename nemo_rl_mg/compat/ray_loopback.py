"""Starts Ray so that nothing leaves the machine."""

import os
import secrets
import site
from pathlib import Path
from typing import Any
from unittest.mock import patch


def start(scratch: Path, **options: Any) -> None:
    """Start a Ray of our own. Its processes get a `HOME` in `scratch`, so workers must be given the real one."""
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # Without this file in its HOME, Ray asks the clouds' metadata addresses where it is, statistics on or off.
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    tokens = AuthenticationTokenLoader.instance()
    if not tokens.has_token(ignore_auth_mode=True):  # Ray would leave a new one in the user's HOME
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
        tokens.reset_cache()
    (home / ".ray").symlink_to(Path.home() / ".ray")
    environment = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this keeps Ray on loopback. Otherwise it finds its address by way of a public DNS server's.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Ray has already read that last variable, on import.
    with patch.dict(os.environ, environment), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        ray.init("local", include_dashboard=False, _temp_dir=str(scratch), **options)
