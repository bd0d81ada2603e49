"""Inputs beyond the limits are refused in one line, and a killed run leaves nothing behind."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.data.test_records import SPANS, records, write

ALIASES = "seed: [&a0 [x,x,x,x,x,x,x,x,x]" + "".join(f", &a{n + 1} [{f'*a{n},' * 9}]" for n in range(9)) + "]"
MERGES = "field: [&m0 {a: b}" + "".join(f", &m{n + 1} {{<<: [{f'*m{n},' * 9}]}}" for n in range(9)) + "]"
HEADER = "question,video,answer,options\n"
CASES = {
    "deep_options.csv": (lambda: f"{HEADER}q,a.mp4,1-2,{'[' * 900}{']' * 900}", "nested at most 100 deep"),
    "deep_answer.csv": (lambda: f"{HEADER}q,a.mp4,{'[' * 10**5}{']' * 10**5},", "nested at most 100 deep"),
    "wide.csv": (lambda: "question," + ",".join(map(str, range(10**5))), "at most 10,000 columns"),
    "tuple.csv": (lambda: f'{HEADER}q,a.mp4,"({"1," * 4_900_000})",', "at most 1,000,000 characters"),
    "lists.jsonl": (lambda: '{"answer": [' + "[]," * 20_000_000 + "[]]}", "at most 5,000,000 commas and brackets"),
    "aliases.yaml": (lambda: f"sources: [a.jsonl]\n{ALIASES}", "line 2: with its aliases written out"),
    "merges.yaml": (lambda: f"sources: [a.jsonl]\n{MERGES}", "line 2: with its aliases written out"),
    "cycle.yaml": (lambda: "sources: &s [*s]", "with its aliases written out"),
    "date.yaml": (lambda: "sources: [a.jsonl]\nname: 2024-02-30", "line 2: '2024-02-30' is no valid timestamp"),
    "tilde.yaml": (lambda: "sources: [~nobody_at_all/a.csv]", "~nobody_at_all/a.csv does not exist"),
    "seed.yaml": (lambda: f"sources: [a.jsonl]\nseed: {'9' * 5000}", ""),
    "hex.yaml": (lambda: f"sources: [a.jsonl]\nseed: 0x{'f' * 5000}", "seed must be a whole number"),
    "long.yaml": (lambda: f"sources: [{'a' * 5000}]", "does not exist"),
}
PREPARE = "import sys; from orarl.cli.main import main; sys.exit(main(['data', 'prepare', *sys.argv[1:]]))"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
# This task kills the process that converts a record, or that process's parent.
KILLER = """
import os, signal
from orarl import register_task
main = os.getpid()
def parse(truth, extra):
    os.kill(main if truth == "main" else os.getpid(), signal.SIGKILL)
register_task("killer", parse=parse, oracle=str, score=lambda response, truth: 1)
"""


def run(*arguments):
    def limit():  # Work that is not linear would reach these limits. They are far above what the cases need.
        resource.setrlimit(resource.RLIMIT_CPU, (25, 25))
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 29, 3 << 29))

    command = [sys.executable, "-c", PREPARE, *arguments, "--out", "out/train.parquet"]
    return subprocess.run(command, env=ENVIRONMENT, preexec_fn=limit, capture_output=True, text=True)


@pytest.mark.parametrize("name", CASES)
def test_an_input_beyond_a_limit_is_refused_in_one_line(name):
    content, message = CASES[name]
    records({"question": "a", "video": "a.mp4", "answer": [1, 2]})
    result = run(write(name, content()), *SPANS)
    [line] = [line for line in result.stderr.splitlines() if line and not line.startswith(name)]  # not the progress
    assert (result.returncode, line[:6]) == (1, "orarl:")
    assert message in line


def kill(who):
    lines = f"{json.dumps({'task': 'killer', 'question': 'a', 'answer': who})}\n" * 5000
    return run(write("a.jsonl", lines), "--register", write("killer.py", KILLER))


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs worker processes")
def test_a_killed_worker_is_an_error_without_a_traceback():
    result = kill("worker")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "A worker process was killed" in result.stderr
    assert not list(Path("out").iterdir())


def test_the_next_run_removes_what_a_killed_run_left(prepare):
    assert kill("main").returncode == -signal.SIGKILL
    assert list(Path("out").glob(".orarl-*/*.spool"))
    prepare(records({"question": "a", "answer": 1}), "--task", "math", out="out/other.parquet")
    assert not list(Path("out").glob(".*"))
