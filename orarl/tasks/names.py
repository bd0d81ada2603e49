"""How records spell the names of families and subtypes."""

import functools
import re

FAMILY_FIELDS = ("task", "task_name", "problem_type", "task_source", "scoring_family", "question_type")


@functools.lru_cache(4096)
def normalise(name: str) -> str:
    """In lower case, with punctuation as spaces."""
    return " ".join(re.findall(r"[^\W_]+", name.lower()))
