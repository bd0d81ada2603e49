"""How records spell the names of families and subtypes."""

import functools
import re

FAMILY_FIELDS = ("task", "task_name", "problem_type", "task_source", "scoring_family", "question_type")


@functools.lru_cache(4096)
def normalise(name: str) -> str:
    """Return the name in lower case and with spaces for punctuation: `Video-QA_MC` becomes `video qa mc`."""
    return " ".join(re.findall(r"[^\W_]+", name.lower()))
