"""What scripts/test_gpu.sh runs. Each part has a process and a time limit of its own, so one hang loses no other."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "transformers", "pytest")
SECONDS, SECONDS_FOR_A_PART, SECONDS_FOR_LAUNCHES = 465, 200, 1800
CPU_PATIENCE = 5  # Without a GPU the limits only have to end a hang, and a busy machine must not reach them.
TESTS = {
    "Triton kernels": "tests/unit/test_softmax.py",
    "Fused attention": "tests/unit/test_attention.py",
    "Recurrent layers": "tests/unit/test_recurrence.py",
    "Shared prompt, each architecture": "tests/unit/test_passes.py",
    "Shared prompt under FSDP, bfloat16": "tests/distributed/test_bare_ranks.py::test_sharded_passes",
    "Reductions between ranks": "tests/distributed/test_bare_ranks.py::test_reductions",
}
# By command: the least speed-up that a GPU should show, under the name that the benchmark gives it.
TARGETS = {
    "benchmarks/log_probs.py": {"Log-probs": 7},
    "benchmarks/passes.py --brief --repeats 2": {"Passes, long prompts": 8, "Passes, long answers": 2.5},
}


class Line(NamedTuple):
    part: str
    outcome: str
    is_good: bool


class Kit:
    def __init__(self, folder, on_cpu):
        self._folder, self._on_cpu, self._patience = folder, on_cpu, CPU_PATIENCE if on_cpu else 1
        self._end = time.monotonic() + SECONDS * self._patience
        self.skipped = []

    def test(self, part, *arguments):
        report = self._folder / f"{part}.xml"
        marker = "not gpu" if self._on_cpu else "gpu"
        options = "-q", "-p", "no:cacheprovider", "-m", marker, f"--junitxml={report}"
        problem = self._run("-m", "pytest", *options, *arguments)
        if not report.exists():
            return Line(part, f"FAILED: {problem}", False)
        counts = Counter()
        for case in ElementTree.parse(report).iter("testcase"):
            if (skip := case.find("skipped")) is not None:
                self.skipped.append(f"{case.get('name')}: {skip.get('message')}")
            tags = {child.tag for child in case}
            counts["FAILED" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
        outcome = ", ".join(f"{count} {name}" for name, count in counts.items())
        return Line(part, outcome or f"FAILED: no test ran, and {problem}", problem is None)

    def measure(self, command, targets):
        saved = self._folder / "speed-ups.json"
        if problem := self._run(*command.split(), "--save", saved, *(["--tiny"] if self._on_cpu else [])):
            return [Line(part, f"FAILED: {problem}", False) for part in targets]
        results = json.loads(saved.read_text())
        return [judge(part, results[part], None if self._on_cpu else target) for part, target in targets.items()]

    def launch(self):
        saved, tiny = self._folder / "launches.json", ["--tiny"] if self._on_cpu else []
        if problem := self._run("-m", "tests.gpu_launches", "--save", saved, *tiny, limit=SECONDS_FOR_LAUNCHES):
            return [Line("Launches", f"FAILED: {problem}", False)]
        return [Line(part, *result) for part, result in json.loads(saved.read_text()).items()]

    def _run(self, *arguments, limit=None):
        """Returns what went wrong, or None."""
        print(f"\n$ python {' '.join(map(str, arguments))}", flush=True)
        limit = limit or max(min(SECONDS_FOR_A_PART * self._patience, self._end - time.monotonic()), 0)
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if self._on_cpu else {}
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True) as process:
            try:
                return f"it ended with status {process.returncode}" if process.wait(limit) else None
            except subprocess.TimeoutExpired:
                return f"it did not end in the {limit:.0f} s that it had"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with the ranks that it started


def judge(part, result, target):
    found = f"{result['speed_up']:.1f} times as fast ({result['size']})"
    if target is None:
        return Line(part, found, True)
    is_met = result["speed_up"] >= target
    return Line(part, f"{found}: the target of {target} is {'met' if is_met else 'MISSED'}", is_met)


def find_cards():
    import torch

    return [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]


def describe(cards):
    names = [name for name in ("torch", "transformers", "triton") if importlib.util.find_spec(name)]
    versions = ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)
    hardware = ", ".join(f"{count} x {name}" for name, count in Counter(cards).items())
    return f"{hardware or 'No card: the CPU, at tiny sizes'}; {versions}"


def left_out(cards):
    if not cards:
        yield "CUDA, NCCL and the speed targets: they need a GPU"
    if len(cards) == 1:
        yield "traffic between cards: NCCL had one rank"
    if cards and not importlib.util.find_spec("fla"):
        yield "the kernel of flash-linear-attention: it is not installed, so transformers' own function ran"
    yield "verl's own worker on a GPU: where verl can be installed, run scripts/test.sh -m gpu"


def main():
    parser = argparse.ArgumentParser("scripts/test_gpu.sh", epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, at tiny sizes")
    parser.add_argument("--launches", action=argparse.BooleanOptionalAction, help="run only those, or all else")
    options, arguments = parser.parse_known_args()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON to an interpreter that has them.")
    start, cards = time.monotonic(), [] if options.cpu else find_cards()
    if not (cards or options.cpu):
        sys.exit("No GPU found: torch sees none. With --cpu the kit runs on the CPU.")

    with tempfile.TemporaryDirectory() as folder:
        kit = Kit(Path(folder), options.cpu)
        lacking = [name for name in ("verl", *["vllm"] * (not options.cpu)) if not importlib.util.find_spec(name)]
        if options.launches:
            lines = [Line("Launches", f"FAILED: they need {' and '.join(lacking)}", False)] if lacking else kit.launch()
        elif arguments:
            files = " ".join({path.partition("::")[0]: None for path in TESTS.values()})
            lines = [kit.test("The tests that you chose", "-o", f"testpaths={files}", *arguments)]
            kit.skipped.append("the other tests and the benchmarks: run it without arguments for those")
        else:
            lines = [kit.test(part, path) for part, path in TESTS.items()]
            lines += [line for command, targets in TARGETS.items() for line in kit.measure(command, targets)]
            if lacking:
                kit.skipped.append(f"the launches on text and on video: they need {' and '.join(lacking)}")
            elif options.launches is None:
                lines += kit.launch()
    print(f"\n{describe(cards)}; {time.monotonic() - start:.0f} s\n\n| Part | Result |\n|-|-|")
    print(*(f"| {line.part} | {line.outcome} |" for line in lines), sep="\n")
    print("\nSkipped:", *(f"- {reason}" for reason in (*kit.skipped, *left_out(cards))), sep="\n")
    sys.exit(0 if all(line.is_good for line in lines) else 1)


if __name__ == "__main__":
    main()
