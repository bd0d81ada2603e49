"""Times `orarl report` on long runs, beside the time that Python takes only to parse their logs."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from orarl.cli.main import main as run_command

NAMED = ("critic/score/mean", "timing_s/step", "timing_s/gen", "response_length/mean", "prompt_length/mean")
METRICS = (*NAMED, "perf/total_num_tokens", "orarl/groups", *(f"actor/metric_{number}" for number in range(147)))


def write_log(path: Path, steps: int) -> None:
    with path.open("w") as file:
        for step in range(steps + 1):
            data = {name: 1 + random.random() for name in METRICS}
            data |= {"val-core/a/reward/mean@1": step / steps} if step % 50 == 0 else {}
            print(json.dumps({"step": step, "data": data}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{method}_seed{seed}.jsonl") for method in ("grpo", "ours") for seed in range(3)]
        for log in logs:
            write_log(log, steps)
        start = time.perf_counter()
        for log in logs:
            list(map(json.loads, log.read_text().splitlines()))
        parsed = time.perf_counter()
        run_command(["report", folder, "--out", f"{folder}/report.html"])
        parsing, whole = parsed - start, time.perf_counter() - parsed
    print(f"Six runs of {steps} steps take {whole:.1f} s, which is {whole / parsing:.1f} times the parsing alone.")


if __name__ == "__main__":
    main()
