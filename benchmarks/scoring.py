"""How scoring time grows on responses made to be slow: 8 times the length should take about 8 times as long.

python benchmarks/scoring.py
"""

import functools
import timeit

from hardware import describe_cpu

from orarl import compute_score

BOX, POINTS = [1, 2, 30, 40], [[5, 5]] * 3
TRUTHS = {
    "temporal_grounding": [2, 6],
    "spatial_grounding": BOX,
    "tracking": {"boxes": {"1": BOX}},
    "spatial_temporal_grounding": {"time": [1, 2], "boxes": {"1": BOX}},
    "segmentation": {"boxes": BOX, "positive_points": POINTS, "negative_points": POINTS},
    "video_qa": "B",
    "spatial_intelligence": "12.5",
    "math": "12",
}
UNITS = ("[", "{", "(", "9", "9 ", "1,", " ", "<answer>", "</answer>", "</think>", "\\boxed{", "####", "#### a\n")
SHORT, LONG = 2**17, 2**20


def seconds(task: str, unit: str, length: int) -> float:
    response = f"<answer>{unit * (length // len(unit))}</answer>"
    return min(timeit.repeat(functools.partial(compute_score, task, response, TRUTHS[task]), number=1, repeat=5))


def main() -> None:
    print(describe_cpu())
    for task in TRUTHS:
        slowest, unit = max((seconds(task, unit, LONG), unit) for unit in UNITS)
        ratio = slowest / seconds(task, unit, SHORT)
        print(
            f"{task:<27} slowest on {unit!r:<12} {1000 * slowest:6.1f} ms for 1 MiB, {ratio:.1f} times that of 128 KiB"
        )


if __name__ == "__main__":
    main()
