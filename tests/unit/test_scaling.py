import numpy as np
import pytest

from orarl.algorithm.advantages import scale_per_task


def test_two_tasks_end_with_equal_spread_and_no_offset():
    tasks = np.array(["wide", "narrow"] * 4)
    advantages = np.array([5, 0.1, -3, 0.3, 9, -0.2, 1, 0])
    scaled, metrics = scale_per_task(advantages, tasks, 0.05)
    for task in ("wide", "narrow"):
        before = advantages[tasks == task]
        assert scaled[tasks == task] == pytest.approx((before - before.mean()) / before.std())
        assert (metrics[f"scaling/{task}/std_before"], metrics[f"scaling/{task}/std_after"]) == pytest.approx(
            (before.std(), 1)
        )


def test_the_floor_bounds_the_gain_and_a_lone_row_is_not_centred():
    tasks = ["quiet", "quiet", "lone", "equal", "equal", "equal"]
    scaled, metrics = scale_per_task(np.array([0.03, 0.01, 0.02, 0.1, 0.1, 0.1]), tasks, 0.05)
    assert scaled[:3] == pytest.approx([0.2, -0.2, 0.4])
    assert not scaled[3:].any()
    assert metrics["scaling/quiet/std_after"] == pytest.approx(0.2)
