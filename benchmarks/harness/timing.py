"""Which rounds count."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

FEWEST_ROUNDS = 3


def warm_median(round_ends: Sequence[float]) -> float:
    """Median seconds a round, without the first two and the last, in which Umbel evaluates."""
    from_second = [end - start for start, end in pairwise(round_ends[:-1])]
    return statistics.median(from_second[1:] or from_second)
