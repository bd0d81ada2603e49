"""A reward function that fails in the way that a response names, and otherwise pays its first digit out of 9."""

import math
import time


def compute_score(solution_str, **_):
    if solution_str == "hang":
        time.sleep(3600)
    failures = {"none": None, "nan": math.nan, "text": "1.0"}
    if solution_str in failures:
        return failures[solution_str]
    return {"score": int(solution_str[0]) / 9, "length": len(solution_str)}
