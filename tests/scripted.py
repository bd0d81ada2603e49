"""One step's rollouts, written down, which both verl and EasyR1 are made to sample. A response's score is its digit."""

from tests.plain_plan import plain_plan

N = 6
# Each prompt's oracle, and its responses.
GROUPS = {
    "Graded.": ("9 best", ["1 a", "7 bb", "3 ccc", "2 d", "5 eeee", "0 f"]),
    "All fail.": ("9 right", ["0 a", "0 bb", "0 c", "0 ddd", "0 e", "0 ff"]),
    "The oracle is beaten.": ("6 fair", ["8 aa", "2 b", "9 c", "4 ddd", "4 e", "1 f"]),
    "The oracle is rejected.": ("0 wrong", ["3 a", "6 b", "1 ccccc", "8 d", "2 ee", "2 f"]),
    "The reward function raises.": ("raise", ["9 a", "9 bb", "5 c", "9 d", "9 e", "7 fff"]),
    "The oracle is too long.": ("9" + " long" * 20, ["4 a", "0 b", "0 cc", "6 d", "0 e", "3 f"]),
}
USABLE = list(GROUPS)[:2]
FAULTS = {"orarl/oracles_rejected": 2, "orarl/oracles_too_long": 1, "orarl/oracles_beaten": 1}


def grade(response):
    return int(response[0]) / 9


def rows():
    """Return every rollout and every usable oracle, each as (prompt, response)."""
    found = []
    for prompt, (oracle, texts) in GROUPS.items():
        found += [(prompt, text) for text in texts]
        if prompt in USABLE:
            found.append((prompt, oracle))
    return found


def planned_advantages(penalties=None, **settings):
    """Return the advantage of each row that should train. `penalties` holds each row's KL penalty."""
    kept = plain_plan(
        scores=[grade(text) for _, text in rows()],
        group_ids=[prompt for prompt, _ in rows()],
        is_oracle=[text == GROUPS[prompt][0] for prompt, text in rows()],
        penalties=[penalties[row] for row in rows()] if penalties else None,
        **settings,
    )
    return {rows()[row]: advantage for row, advantage in kept.items()}
