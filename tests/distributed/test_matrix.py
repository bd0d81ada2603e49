"""The pairwise matrix, in the real worker and on the engine that `+orarl=rehearsal` gives it."""

import functools
import itertools

import pytest

from tests.distributed.matrix_checks import CELLS, FACTORS
from tests.distributed.pairs import pairs_of
from tests.distributed.ranks import find_checks, run_checks

MODULES = ["tests.distributed.matrix_checks"]


@pytest.fixture(scope="module")
def outcomes_on(tmp_path_factory):
    @functools.cache
    def run(ranks):
        return run_checks("gloo", ranks, tmp_path_factory.mktemp("matrix"), MODULES, ORARL_REHEARSAL="1")

    return run


@pytest.mark.parametrize("name", find_checks(MODULES))
def test_a_cell_has_the_reference_s_gradient(outcomes_on, name):
    outcome = outcomes_on(find_checks(MODULES)[name].ranks)[name]
    assert outcome == "passed", outcome


def test_every_two_values_meet_unless_they_are_refused_together():
    values = [(name, value) for name, values in FACTORS.items() for value in values]
    wanted = {(one, other) for one, other in itertools.combinations(values, 2) if one[0] != other[0]}
    split, anchored = ("sequence_ranks", 2), ("teacher", "anchored")
    assert wanted.difference(*(pairs_of(vars(cell)) for cell in CELLS)) == {
        (("packed", False), split),
        (split, ("ranks", 1)),
        (("family", "qwen3_next"), split),
        (("family", "gpt_oss"), split),
        (("family", "qwen3_5"), split),
        (("family", "qwen3_5_moe"), split),
        (anchored, split),
        (anchored, ("fused", True)),
    }
