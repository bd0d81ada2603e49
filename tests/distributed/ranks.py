"""`python -m tests.distributed.ranks BACKEND RANKS FOLDER MODULE...` runs each `check_*` of the modules on all ranks.

A check is the same code on every rank, and gets a `Rank`. Its outcome goes to FOLDER/RANK.json.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    device: str
    folder: Path

    def share(self, tensor):
        """This rank's part of a tensor that all ranks hold. The parts are uneven, and some may be empty."""
        return tensor.tensor_split(self.count)[self.number].to(self.device)


def find_checks(module_names):
    modules = [importlib.import_module(f"tests.distributed.{name}") for name in module_names]
    return {name: check for module in modules for name, check in vars(module).items() if name.startswith("check_")}


def run_rank(number, backend, count, folder, module_names):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # verl's worker reads them; the file below connects
    device = "cuda" if backend == "nccl" else "cpu"
    if device == "cuda":
        torch.cuda.set_device(number)
    store = f"file://{folder / 'rendezvous'}"
    dist.init_process_group(backend, store, timedelta(seconds=120), world_size=count, rank=number)
    outcomes = {}
    for name, check in find_checks(module_names).items():
        try:
            check(Rank(number, count, device, folder))
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
            raise  # the other ranks may be waiting in a collective; this ends them
        finally:
            (folder / f"{number}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    backend, count, folder, *module_names = sys.argv[1:]
    find_checks(module_names)  # imported once, where the ranks can fork
    gc.freeze()  # verl collects garbage whenever a worker starts
    arguments = backend, int(count), Path(folder), module_names
    method = "fork" if backend == "gloo" and sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(run_rank, arguments, int(count), start_method=method)
