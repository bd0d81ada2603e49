"""Runs `orarl data prepare` on the pinned inputs, with whichever orarl is imported.

Run as a script under release 0babcc4, it wrote `stored/prepared`.
"""

import json
import os
import shutil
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


if __name__ == "__main__":
    os.chdir(INPUTS)
    shutil.rmtree(PREPARED, ignore_errors=True)
    for name, command in COMMANDS.items():
        prepare(command, PREPARED / f"{name}.parquet")
