"""Runs `orarl data prepare` on the pinned inputs, with whichever orarl is imported.

Run as a script under release 0babcc4, it wrote `stored/prepared`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from orarl.cli.main import main

INPUTS = Path(__file__).resolve().parent / "inputs"
PREPARED = INPUTS.parent / "stored/prepared"

# The arguments that wrote each stored file, from within the folder of the inputs.
COMMANDS = {
    "verl": ["mixture.yaml"],
    "easyr1": ["mixture.yaml", "--trainer", "easyr1"],
    "verl_embedded": ["embedded.parquet", "--task", "video_qa"],
    "easyr1_embedded": ["embedded.parquet", "--task", "video_qa", "--trainer", "easyr1"],
}


def prepare(arguments, out):
    """Write `out`, and return its manifest."""
    assert main(["data", "prepare", *arguments, "--out", str(out)]) == 0
    return json.loads(out.with_suffix(".manifest.json").read_text())


def prepare_large_input(folder):
    """Return the checksums of outputs that have several row groups, some ended by their rows and one by its bytes."""
    questions = [f"What is {number} + 1?" for number in range(9000)]
    questions += [f"What is {number} + 1? " + "Think. " * 100_000 for number in range(14)]
    records = [{"task": "math", "problem": question, "answer": number} for number, question in enumerate(questions)]
    source = folder / "large.jsonl"
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    files = prepare([str(source), "--held-out", "100", "--quota", "8900"], folder / "large.parquet")["files"]
    return {part: files[part]["sha256"] for part in ("train", "held_out")}


if __name__ == "__main__":
    os.chdir(INPUTS)
    shutil.rmtree(PREPARED, ignore_errors=True)
    for name, command in COMMANDS.items():
        prepare(command, PREPARED / f"{name}.parquet")
    with tempfile.TemporaryDirectory() as scratch:
        (PREPARED / "large.json").write_text(json.dumps(prepare_large_input(Path(scratch)), indent=2) + "\n")
