"""Keeps the Ray of the demo and the tests on this machine, and stops it from sending telemetry."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def local_ray_environment() -> Iterator[dict[str, str]]:
    """Yield the environment for a verl process that starts a private Ray on 127.0.0.1, with no telemetry."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with tempfile.TemporaryDirectory(prefix="orarl-") as home:
        # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        yield {
            "PYTHONUSERBASE": str(Path.home() / ".local"),
            **os.environ,
            "HOME": home,
            "XDG_CACHE_HOME": str(cache),  # downloaded models stay where the real home has them
            "RAY_ADDRESS": "local",  # never join a cluster that is already running
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # Ray otherwise reports that statistics are off
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
