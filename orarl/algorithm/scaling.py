"""Per-task scaling, so that a task whose rewards spread widely does not drown out the others."""

from collections.abc import Sequence

import numpy as np

from orarl.algorithm.groups import Floats, Groups


def scale_per_task(advantages: Floats, tasks: Sequence[str], floor: float) -> tuple[Floats, dict[str, float]]:
    """Centre each task's advantages and divide them by max(population standard deviation, floor).

    For example, 0.1 and 0.5 become -1 and 1. A task's only row is not centred, because that would make it 0.
    """
    groups = Groups.from_rows(tasks, np.zeros(len(tasks), bool))
    centred = groups.centre(advantages)
    spread = groups.rms(centred)
    divisor = np.maximum(spread, floor)
    scaled = np.where(groups.sizes[groups.of_row] == 1, advantages, centred) / divisor[groups.of_row]
    stats = {"std_before": spread, "std_after": spread / divisor}
    return scaled, {
        f"scaling/{task}/{name}": float(values[number])
        for name, values in stats.items()
        for number, task in enumerate(groups.ids)
    }
