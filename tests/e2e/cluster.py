"""A real Ray cluster on loopback addresses, whose nodes each have their own Python environment."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from orarl.integrations.launch.local_run import local_ray_environment
from tests.conftest import ROOT
from tests.e2e.launching import Run, probe_variables

# Ray lets a node join only in a mode that replaces 127.0.0.1 by the machine's outward address. It leaves these alone.
HEAD, NODE = "127.0.0.2", "127.0.0.{}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster:
    def __init__(self, folder, environment, stack):
        self.folder, self._environment, self._stack = folder, environment, stack
        self._port, self._dashboard, self._nodes = free_port(), free_port(), 0

    def add_node(self, python):
        """The first is the head. Each has the slots for one rank of `+orarl=cpu`."""
        options = [f"--address={HEAD}:{self._port}"]
        if not self._nodes:
            temporary = self._stack.enter_context(tempfile.TemporaryDirectory())  # socket paths must be short
            options = ["--head", f"--port={self._port}", f"--temp-dir={temporary}", "--dashboard-host=127.0.0.1"]
            options += [f"--dashboard-port={self._dashboard}", f"--ray-client-server-port={free_port()}"]
        options += ["--num-cpus=6", "--num-gpus=1", "--object-store-memory=200000000"]
        options += [f"--node-ip-address={NODE.format(2 + self._nodes)}"]
        options += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        self._nodes += 1
        log = self.folder / f"node-{self._nodes}.log"
        output = self._stack.enter_context(log.open("w"))
        command = [python, "-m", "ray.scripts.scripts", "start", "--block", *options]
        node = subprocess.Popen(command, cwd=self.folder, env=self._with(python), stdout=output, stderr=output)
        self._stack.callback(node.wait, timeout=120)
        self._stack.callback(node.terminate)
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    @property
    def address(self):
        return f"http://127.0.0.1:{self._dashboard}"

    def submit(self, *arguments):
        return self.run(ROOT / "scripts/submit.sh", "--address", self.address, *arguments)

    def run(self, *command, python=sys.executable):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 1500}
        job = subprocess.run(command, cwd=self.folder, env=self._with(python), **options)
        return Run(self.folder, job.returncode, job.stdout)

    def _with(self, python):
        folders = [Path(python).parent, Path(sys.executable).parent, os.environ["PATH"]]  # the second has pip
        return self._environment | {"PATH": os.pathsep.join(map(str, folders))}


@contextlib.contextmanager
def start_cluster(folder, *pythons):
    with local_ray_environment() as environment, contextlib.ExitStack() as stack:
        del environment["RAY_ADDRESS"]
        environment |= probe_variables(folder) | {"PYTHONUNBUFFERED": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        environment |= {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1"}  # for a wheel file that Ray itself installs
        token = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
        subprocess.run(token, env=environment, check=True, stdout=subprocess.DEVNULL)  # into the private home
        cluster = Cluster(folder, environment, stack)
        for python in pythons:
            cluster.add_node(python)
        yield cluster
