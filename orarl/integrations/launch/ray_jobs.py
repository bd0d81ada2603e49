"""Runs verl's training command as a job on a Ray cluster that the user names."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ray.job_submission import JobStatus, JobSubmissionClient

from orarl.errors import OraRLError
from orarl.integrations.launch.local_run import MODULE, find_error


class Cluster:
    def __init__(self, address: str, runtime_env: Mapping[str, Any]) -> None:
        if not address.startswith(("http://", "https://")):
            raise OraRLError(f"--address must be the dashboard's, such as http://HEAD:8265, not {address!r}.")
        self.address, self._runtime_env = address, dict(runtime_env)
        with self.explained():
            self.client = JobSubmissionClient(address)

    def start(self, arguments: Sequence[str], log: Path, job: str) -> "Job":
        """Submit the command, unless the cluster still knows the earlier `job`, which is then followed instead."""
        with self.explained():
            if not (job and any(known.submission_id == job for known in self.client.list_jobs())):
                command = shlex.join(["python", "-m", MODULE, *arguments])
                job = self.client.submit_job(entrypoint=command, runtime_env=dict(self._runtime_env))
        return Job(self, job, log)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            raise OraRLError(f"The Ray cluster at {self.address} failed: {error}") from None


class Job:
    def __init__(self, cluster: Cluster, job: str, log: Path) -> None:
        self._cluster, self.job, self._log = cluster, job, log

    def poll(self) -> str | None:
        with self._cluster.explained():
            info = self._cluster.client.get_job_info(self.job)
            if not info.status.is_terminal():
                return None
            output = self._cluster.client.get_job_logs(self.job)
        self._log.write_text(output, encoding="utf-8", errors="replace")
        if info.status == JobStatus.SUCCEEDED:
            return ""
        return f"Its job {self.job} is {info.status.lower()}: {find_error(output or info.message or '')}"

    def stop(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # The cluster's failure may be why we are stopping.
            self._cluster.client.stop_job(self.job)
