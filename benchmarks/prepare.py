"""Time and peak memory of `orarl data prepare` on a generated mixture, at two sizes.

python benchmarks/prepare.py [--rows 1000000]
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from hardware import describe_cpu

ROWS_FOR_A_FILE = 10
WORDS = ["a", "the", "person", "opens", "closes", "door", "window", "walks", "into", "kitchen", "holding", "red", "cup"]


def make_record(number: int, rng: random.Random) -> dict[str, Any]:
    """Make a record that holds a span, a box or a choice, in turn."""
    record = {"problem": f"{' '.join(rng.choices(WORDS, k=12))} {number}", "video": f"{number // ROWS_FOR_A_FILE}.mp4"}
    if number % 3 == 0:
        return record | {"problem_type": "temporal grounding", "answer": [rng.randrange(900) / 10, 99]}
    if number % 3 == 1:
        return record | {"problem_type": "spatial grounding", "answer": {"bbox_2d": rng.sample(range(1000), 4)}}
    return record | {"problem_type": "multiple choice", "options": rng.sample(WORDS, 4), "answer": rng.choice("ABCD")}


def measure(rows: int) -> tuple[float, float]:
    """Seconds, and MiB of all its processes. Rows are checked for their files, deduplicated, capped and split."""
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        with (folder / "records.jsonl").open("w") as file:
            file.writelines(json.dumps(make_record(number, rng)) + "\n" for number in range(rows))
        for number in range(rows // ROWS_FOR_A_FILE + 1):
            (folder / f"{number}.mp4").touch()
        command = [str(Path(sys.executable).with_name("orarl")), "data", "prepare", "records.jsonl"]
        command += ["--out", "out/train.parquet", "--held-out", "512", "--max-per-media", "9", "--skip-media"]
        start = time.perf_counter()
        process, peak = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children())))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"orarl data prepare failed on {rows} rows.")
        return time.perf_counter() - start, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    results = {count: measure(count) for count in (rows // 10, rows)}
    print(describe_cpu())
    for count, (seconds, mebibytes) in results.items():
        print(f"{count:>9} rows: {seconds:.1f} s, {mebibytes:.0f} MiB")
    print(f"10 times the rows take {results[rows][0] / results[rows // 10][0]:.1f} times as long.")


if __name__ == "__main__":
    main()
