"""Runs a command so that verl's launchers and Ray's workers are forks of this process, on Linux and without a GPU.

    python benchmarks/preloading/fork_server.py COMMAND ...

Most of the cost of a short launch is the import of the same libraries in seven processes. Starting Ray is a small part,
so sharing one Ray would save little. Only the libraries are loaded here. Each fork imports verl, Ray and orarl itself,
under its own environment, and computes what a fresh process would. A Python of another environment is left alone.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

LIBRARIES = (
    *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "tensordict", "torchvision"),
    *(f"transformers.{name}" for name in ("modeling_utils", "modeling_layers", "processing_utils", "generation.utils")),
    *(f"transformers.models.auto.{name}_auto" for name in ("modeling", "tokenization", "processing")),
    *("peft", "accelerate", "datasets", "pandas", "scipy.optimize", "fastapi", "uvicorn", "aiohttp"),
    *("torchdata.stateful_dataloader", "hydra.utils"),
)


def preload() -> None:
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    assert not {"ray", "verl", "orarl"} & set(sys.modules)
    hydra = sys.modules["hydra.utils"]
    vars(hydra)["instantiate"] = functools.partial(instantiate, hydra.instantiate)
    gc.freeze()  # The forks then neither scan nor copy these objects.
    gc.enable()


def instantiate(through_hydra: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a class that has no settings directly. verl makes one for each rollout, and Hydra takes 2 ms over that."""
    if isinstance(config, dict) and config.keys() == {"_target_"}:
        return sys.modules["hydra.utils"].get_class(config["_target_"])(*args, **kwargs)
    return through_hydra(config, *args, **kwargs)


def serve(command: list[str]) -> socket.socket:
    """Start the command, and return each caller's connection in a fork. This process exits with the command."""
    folder = tempfile.mkdtemp()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/socket")
        server.listen(64)
        server.settimeout(0.5)
        paths = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
        variables = {"PRELOAD_SOCKET": address, "PRELOAD_BIN": os.path.dirname(sys.executable), "PYTHONPATH": paths}
        process = subprocess.Popen(command, env=os.environ | variables)
        while True:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == process.pid:
                    shutil.rmtree(folder)
                    os._exit(os.waitstatus_to_exitcode(ended[1]))
            try:
                caller, _ = server.accept()
            except TimeoutError:
                continue
            if os.fork() == 0:
                return caller
            caller.close()


def supervise(caller: socket.socket) -> None:
    """Fork once more, and return in the child. The parent tells the caller how it ended, or ends it with the caller."""
    child = os.fork()
    if child == 0:
        caller.close()
        return

    def end_with_caller() -> None:
        with contextlib.suppress(OSError):
            caller.recv(1)
            os.kill(child, signal.SIGTERM)

    threading.Thread(target=end_with_caller, daemon=True).start()
    with contextlib.suppress(OSError):
        caller.sendall(bytes([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256]))
    os._exit(0)


def take_the_place_of(caller: socket.socket) -> None:
    """Run the caller's program, with its streams, folder and environment."""
    _, streams, _, _ = socket.recv_fds(caller, 1, 3)
    with caller.makefile("rb") as lines:
        request = json.loads(lines.readline())
    supervise(caller)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    arguments = request["arguments"]
    if arguments[0] == "-m":
        sys.path[:], sys.argv = [os.getcwd(), *request["path"]], arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[:], sys.argv = [os.path.dirname(arguments[0]), *request["path"]], arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    preload()
    take_the_place_of(serve(sys.argv[1:]))
