"""What a benchmark ran on."""

import os
import platform
import re
from pathlib import Path


def describe_cpu() -> str:
    named = re.search(r"model name\s*: (.*)", _read_cpu_info())
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, Python {platform.python_version()}"


def computes_bfloat16() -> bool:
    """Return whether the processor has instructions for it. Without them, float32 is about seven times as fast."""
    return bool({"avx512_bf16", "amx_bf16"} & set(_read_cpu_info().split()))


def _read_cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""
