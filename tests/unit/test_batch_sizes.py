from hypothesis import given
from hypothesis import strategies as st

from orarl.integrations.verl_plugin.batch_sizes import BatchSizes


@given(st.integers(2, 17), st.integers(1, 64), st.integers(1, 16), st.integers(1, 64))
def test_sizes_divide_and_stay_as_close_to_the_user_s_as_they_can(rows_per_prompt, prompts, ranks, limit):
    sizes = BatchSizes(rows_per_prompt, prompts, ranks)
    assert sizes.mini_batch % ranks == 0
    assert 0 <= sizes.mini_batch - prompts * rows_per_prompt < ranks
    fitting = [size for size in range(1, limit + 1) if sizes.mini_batch % (size * ranks) == 0]
    assert sizes.micro_batch(limit, sizes.mini_batch) == max(fitting)
