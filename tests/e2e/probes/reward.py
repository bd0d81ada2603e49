"""A user's reward function: 1 for the right answer, and a scattered grade below that for any other."""

import json
import os
import zlib


def grade(response, truth):
    if response.startswith("wrong"):
        return 0.0
    return 1.0 if response.endswith(f"={truth}") else 0.05 + 0.9 * zlib.crc32(response.encode()) / 2**32


def compute_score(data_source, solution_str, ground_truth, extra_info):
    with open(f"{os.environ['PROBE_DIR']}/scored.jsonl", "a") as file:
        file.write(json.dumps({"split": extra_info["split"], "response": solution_str}) + "\n")
    if solution_str.startswith("raise"):
        raise RuntimeError("The reward function cannot read this.")
    return grade(solution_str, ground_truth)
