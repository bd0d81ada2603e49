"""The references that other tests compare with are right, and owe nothing to the product."""

import ast
import json
import random

import pytest

from orarl import OraRLConfig, plan_step
from tests.conftest import ROOT
from tests.plain_plan import plain_plan

REFERENCES = [
    "tests.distributed.cell_reference",
    "tests.e2e.reference",
    "tests.plain_objective",
    "tests.plain_plan",
    "tests.scripted",
    "tests.whole_batch",
]
OTHER_VALUES = {
    "gain_gamma": [0, 1, 3],
    "oracle_scale": [0.1, 5],
    "oracle_gap_beta": [0.5, 1],
    "oracle_cap_ratio": [None, 0.3],
    "oracle_cap_min": [0, 0.2],
    "oracle_cap_max": [0.25, 2],
    "keep_positive": [0, 2],
    "keep_negative": [1, 3],
    "rms_match": [False],
    "rms_min_scale": [0, 0.9],
    "sigma_floor": [0.17],
    "prune": [False],
    "correct": [False],
    "oracle_boost": [0.7],
    "boost_weight": ["shortfall"],
}


def random_rows(rng):
    """Return shuffled rows of (score, group, is_oracle), with ties, equal scores, and beaten and missing oracles."""
    rows = []
    for group in range(rng.randint(1, 4)):
        levels = rng.choice([[0], [1], [0, 1], [0, 0.25, 0.5, 1], [0.3, 0.3001], [rng.random() for _ in range(30)]])
        rows += [(rng.choice(levels), group, False) for _ in range(rng.randint(5, 9))]
        if rng.random() < 0.8:
            rows.append((rng.choice([1, rng.random()]), group, True))
    rng.shuffle(rows)
    return rows


def test_plan_step_agrees_with_the_plain_plan():
    for seed in range(300):
        rng = random.Random(seed)
        scores, groups, is_oracle = zip(*random_rows(rng), strict=True)
        settings = {key: rng.choice(values) for key, values in OTHER_VALUES.items() if rng.random() < 0.2}
        largest_penalty = rng.choice([0, 0, 0.1])
        penalties = [rng.uniform(-largest_penalty, largest_penalty) for _ in scores]

        expected = plain_plan(scores, groups, is_oracle, penalties, **settings)
        rewards = [score - penalty for score, penalty in zip(scores, penalties, strict=True)]
        plan = plan_step(rewards, groups, is_oracle, OraRLConfig(**settings), scores=scores)
        assert plan.keep.tolist() == list(expected), f"seed {seed}"
        assert plan.advantages.tolist() == pytest.approx(list(expected.values()), abs=1e-9), f"seed {seed}"


def test_the_plain_plan_gives_the_published_values(shared_file):
    cases = json.loads(shared_file("vectors.json").read_text())["orarl"]
    assert cases
    for case in cases:
        kept = plain_plan(case["rewards"], case["group_ids"], case["is_oracle"], **case["config"])
        published = zip(case["expected"]["kept_rows"], case["expected"]["advantages_after_correction"], strict=True)
        assert kept == pytest.approx(dict(published), abs=1e-5), case["name"]


def imports_of(module):
    """Return all that a module of the tests imports, itself or through other modules of the tests."""
    found, waiting = set(), [module]
    while waiting:
        path = ROOT / f"{waiting.pop().replace('.', '/')}.py"
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        waiting += [name for name in names - found if (ROOT / f"{name.replace('.', '/')}.py").exists()]
        found |= names
    return found


@pytest.mark.parametrize("module", REFERENCES)
def test_a_reference_imports_nothing_of_orarl(module):
    assert [name for name in imports_of(module) if name.partition(".")[0] == "orarl"] == []
