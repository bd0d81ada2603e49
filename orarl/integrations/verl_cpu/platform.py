"""verl's hardware interface, for a machine without an accelerator."""

import contextlib
import resource
import sys
from typing import Any

import psutil
import torch
from verl.plugin.platform import PlatformBase

from orarl.integrations.verl_cpu import do_nothing


class _DeviceModule:
    """`torch.cpu`, with the functions of `torch.cuda` that verl calls on any device."""

    empty_cache = ipc_collect = staticmethod(do_nothing)
    manual_seed = staticmethod(torch.manual_seed)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self) -> str:
        return "CPU"

    def memory_allocated(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def max_memory_allocated(self) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def mem_get_info(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total


class CPUPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _DeviceModule()

    set_device = synchronize = empty_cache = set_allocator_settings = do_nothing
    profiler_start = profiler_stop = cudart = do_nothing
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        """Return False, so that only a preset selects the CPU. A GPU cluster's head node has no GPU either."""
        return False

    def current_device(self) -> str:
        return "cpu"  # verl hands this to Tensor.to, which reads a number as an accelerator's

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def nvtx_range(self, msg: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def ray_resource_name(self) -> str:
        return "GPU"  # verl counts no other resource but NPU, so the preset declares one slot for each rank

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False
