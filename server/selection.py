"""Choosing a round's clients."""

from collections.abc import Callable, Sequence

import numpy as np

Selector = Callable[[Sequence[int], int, np.random.Generator], list[int]]


def uniform(idle: Sequence[int], count: int, rng: np.random.Generator) -> list[int]:
    return sorted(idle[index] for index in rng.choice(len(idle), count, replace=False).tolist())
