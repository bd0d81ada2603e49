"""One record of each family in the published format, over drawn media."""

import json

from tests.tiny_vision import write_image, write_video

TEXT_TASKS = {"multiple_choice", "label", "exact_match", "token_f1"}  # RECORDS has one record of each other task.
POINTS = {"positive_points": [[1, 2], [3, 4], [5, 6]], "negative_points": [[70, 8], [9, 90], [80, 80]]}
RECORDS = [
    {"problem_type": "temporal grounding", "problem": "<video> a jump", "answer": [1, 2.5], "videos": ["0.mp4"]},
    {"problem_type": "refcoco", "problem": "the cat", "answer": {"bbox_2d": [10, 20, 500, 600]}, "image": "1.png"},
    {"problem_type": "tracking", "problem": "the dog", "answer": {"boxes": {"1": [1, 2, 30, 40]}}, "video": "2.mp4"},
    {
        "problem_type": "stvg",
        "problem": "a fall",
        "answer": {"time": [1, 1], "boxes": [[5, 6, 7, 8]]},
        "video": "3.mp4",
    },
    {
        "problem_type": "segmentation",
        "problem": "the hat",
        "answer": {"boxes": [0, 0, 9, 9], **POINTS},
        "image": "4.png",
    },
    {"problem_type": "mc", "problem": "Which?", "options": ["up", "down"], "answer": "B", "images": ["5.png", "6.png"]},
    {"problem_type": "object_counting", "problem": "How many?", "answer": "3", "video": "7.mp4"},
    {"problem_type": "math", "problem": "2 + 2?", "answer": "2 + 2 = 4\n#### 4"},
]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_media(folder):
    """Of different sizes and lengths."""
    for number in (0, 2, 3, 7):
        write_video(folder / f"{number}.mp4", seconds=3 + number % 2, width=64 + 32 * (number % 3), seed=number)
    for number in (1, 4, 5, 6):
        write_image(folder / f"{number}.png", height=64 + 32 * (number % 3), seed=number)
