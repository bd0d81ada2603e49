"""What a benchmark ran on."""

import os
import platform
import re
from pathlib import Path


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, Python {platform.python_version()}"
