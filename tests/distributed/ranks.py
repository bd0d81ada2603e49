"""`python -m tests.distributed.ranks BACKEND RANKS FOLDER MODULE...` runs each `check_*` of the modules on all ranks.

A check is the same code on every rank, and gets a `Rank`. One with the attribute `ranks` runs on that many alone.
The outcomes go to FOLDER/outcomes.json. RANKS_ONLY, a regular expression, picks checks by name.
"""

import faulthandler
import gc
import importlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from orarl.models.passes import response_head
from tests.conftest import ROOT


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    device: str
    folder: Path

    def share(self, tensor):
        """This rank's part of a tensor that all ranks hold. The parts are uneven, and some may be empty."""
        return tensor.tensor_split(self.count)[self.number].to(self.device)


def find_checks(module_names, count=None):
    return {
        name: check
        for module in map(importlib.import_module, module_names)
        for name, check in vars(module).items()
        if name.startswith("check_") and count in (None, getattr(check, "ranks", count))
        if re.search(os.environ.get("RANKS_ONLY", ""), name)
    }


def run_checks(backend, count, folder, module_names, **variables):
    """In new processes. Returns "passed", or the error, by the name of each check."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    variables |= {"RAY_ENABLE_AUTO_CONNECT": "0", "VERL_DISABLE_FLASH_ATTN_CE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    if backend == "gloo":
        variables |= {"VERL_PLATFORM": "orarl_cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", __name__, backend, str(count), folder, *module_names]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-4000:]
    print(result.stderr[-20000:], file=sys.stderr)
    return read_outcomes(folder)


def read_outcomes(folder):
    return json.loads((folder / "outcomes.json").read_text())


def record(folder, name, outcome):
    (folder / "outcomes.new").write_text(json.dumps(read_outcomes(folder) | {name: outcome}, indent=1))
    (folder / "outcomes.new").replace(folder / "outcomes.json")


def run_rank(number, backend, count, folder, module_names, names):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # verl's worker reads them; the file below connects
    response_head.CHUNK_ELEMENTS = {"cpu": 700, "gpu": 700}  # seven tokens, so that tiny batches have several chunks
    device = "cuda" if backend == "nccl" else "cpu"
    if device == "cuda":
        torch.cuda.set_device(number)
    store = f"file://{folder / f'rendezvous-{len(names)}'}"
    dist.init_process_group(backend, store, timedelta(seconds=120), world_size=count, rank=number)
    for name in names:
        faulthandler.dump_traceback_later(110)  # If a rank hangs, this shows where, just before its peers give up.
        find_checks(module_names)[name](Rank(number, count, device, folder))
        dist.barrier()
        if number == 0:
            record(folder, name, "passed")
        dist.barrier()
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


def main(backend, count, folder, module_names):
    """A failure ends all ranks, since the others may be waiting in a collective. New ones take the next check."""
    names = list(find_checks(module_names, count))  # imported once, where the ranks can fork
    gc.freeze()  # verl collects garbage whenever a worker starts
    method = "fork" if backend == "gloo" and sys.platform == "linux" else "spawn"
    (folder / "outcomes.json").write_text("{}")
    while names := [name for name in names if name not in read_outcomes(folder)]:
        try:
            arguments = backend, count, folder, module_names, names
            torch.multiprocessing.start_processes(run_rank, arguments, count, start_method=method)
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            record(folder, next((name for name in names if name not in read_outcomes(folder)), names[-1]), str(error))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
