from hypothesis import given
from hypothesis import strategies as st

from orarl.integrations.verl_plugin.batch_sizes import Split, mini_batch

splits = st.builds(Split, st.integers(1, 16), st.integers(1, 4))


def divides(rows, split, micro_batch=1):
    return rows % (split.ranks * split.micro_batch_group * micro_batch) == 0


@given(st.integers(2, 1000), splits, splits, st.integers(1, 64))
def test_sizes_divide_and_stay_as_close_to_the_user_s_as_they_can(rows, actor, reference, limit):
    size = mini_batch(rows, [actor, reference])
    assert [n for n in range(rows, size + 1) if divides(n, actor) and divides(n, reference)] == [size]
    for split in (actor, reference):
        assert split.micro_batch(limit, size) == max(n for n in range(1, limit + 1) if divides(size, split, n))
