"""A subprocess environment in which Flower and Ray make no external requests."""

import os
import site
from pathlib import Path

from fedevent.common.disk_cache import get_cache_directory
from fedevent.common.environment import MALLOC_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT

QUIET_LOGGING_ENVIRONMENT = {
    "FLWR_LOG_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",  # Flower and Ray warn about their own deprecations
}


def build_isolated_environment(home_directory: Path) -> dict[str, str]:
    """Return an environment with `home_directory` as HOME, which keeps the user's cache paths.

    Also write `ray_bootstrap_config.yaml` there, which is the only way to disable Ray's probe of
    cloud metadata addresses.
    """
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    paths = {
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    for name in *paths, "HF_HOME", "HF_HUB_CACHE", "PYTHONPATH":
        if value := os.environ.get(name):  # the subprocess has another working directory
            parts = (Path(part).expanduser().absolute() for part in value.split(os.pathsep))
            paths[name] = os.pathsep.join(map(str, parts))
    paths["FEDEVENT_CACHE"] = str(get_cache_directory())
    return {
        **QUIET_LOGGING_ENVIRONMENT,
        **MALLOC_ENVIRONMENT,
        **os.environ,
        **paths,
        **NO_TELEMETRY_ENVIRONMENT,
        "HOME": str(home_directory),
    }
