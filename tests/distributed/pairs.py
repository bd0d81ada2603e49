"""A small set of cells in which every two values of any two factors meet at least once."""

import itertools
import random


def pairs_of(cell):
    return set(itertools.combinations(cell.items(), 2))


def cover_pairs(factors, is_possible, seed, draws=6000):
    """Greedily, from random cells. Returns them, each a value by the name of its factor."""
    rng = random.Random(seed)
    drawn = ({name: rng.choice(values) for name, values in factors.items()} for _ in range(draws))
    candidates = [(cell, pairs_of(cell)) for cell in drawn if is_possible(cell)]
    missing, cells = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        cell, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        cells.append(cell)
        missing -= pairs
    return cells
