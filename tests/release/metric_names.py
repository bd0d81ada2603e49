"""The names of the metrics that the release logged.

The stored log is that of the launch in tests/e2e/test_objective.py, which turns on every term and guard. So it holds
every name that the release's manual lists, and verl's own beside them.
"""

import json
from pathlib import Path

LOG = Path(__file__).parent / "stored/comparison/orarl/lr-0.05/seed-5/metrics.jsonl"

# How the names begin that every run of the method logs, on any host.
OF_THE_METHOD = ("orarl/", "groups/")
OF_THE_OBJECTIVE = ("opd/", "anchor/", "offline/", "teacher/", "scaling/", "guards/", "speed/")
# These are verl's names, but the plugin computes them, so that they count no oracle or so that a pass is saved.
OF_THE_ROLLOUTS = ("critic/", "response_length/", "actor/entropy", "rollout_corr/", "training/rollout_")


def released_names(prefixes="", step=1):
    """Return the names that the release logged at this step, and that begin with one of the prefixes."""
    lines = map(json.loads, LOG.read_text().splitlines())
    [metrics] = [line["data"] for line in lines if line["step"] == step]
    names = {name for name in metrics if name.startswith(prefixes)}
    assert names, f"The release logged no name that begins with {prefixes}."
    return names
