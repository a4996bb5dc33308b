"""Exactly normal values from random bits, by the ziggurat method (Marsaglia and Tsang, 2000).

Layers of equal area cover the density. A value is a uniform point in a random layer, and all but
one in a thousand lie so far inside that a comparison accepts them.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Words = Callable[[int], NDArray[np.int64]]

LAYERS = 4096
# Where the tail starts: the one place at which the top layer's area equals the others'.
_TAIL = 4.3859450348713045
_TAIL_CHANCE = math.erfc(_TAIL / math.sqrt(2)) / 2
# So many values stay in the processor's cache.
_BLOCK = 2**15
_BITS_OF_TWO = np.float64(2).view(np.uint64)


@cache
def edges() -> Floats:
    """Each layer's half width, and then 0. The first layer holds the tail too."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + _TAIL_CHANCE * math.sqrt(2 * math.pi)
    found = [area / height, _TAIL]
    while len(found) < LAYERS:
        height += area / found[-1]
        found.append(math.sqrt(-2 * math.log(height)))
    return np.array([*found, 0.0])


def normal(count: int, deviation: float, words: Words) -> Floats:
    """`words` gives that many random 64-bit integers."""
    if not (count and deviation):
        return np.zeros(count)
    values, doubtful, layers = np.empty(count), [], []
    outer, inner = edges() * deviation, edges()[1:] * deviation
    for first in range(0, count, _BLOCK):
        block = values[first : first + _BLOCK]
        # A word's low 12 bits choose the layer. The rest are the digits of a float from 2 to 4.
        layer, digits = (drawn := words(len(block))) & (LAYERS - 1), block.view("<u8")
        np.right_shift(drawn.view("<u8"), 12, out=digits)
        digits |= _BITS_OF_TWO
        block -= 3
        block *= outer.take(layer, mode="wrap")
        places = np.flatnonzero(np.abs(block) >= inner.take(layer, mode="wrap"))
        doubtful.append(places + first)
        layers.append(layer[places])
    if len(places := np.concatenate(doubtful)):
        values[places] = deviation * settled(
            values[places] / deviation, np.concatenate(layers), words
        )
    return values


def settled(points: Floats, layers: NDArray[np.int64], words: Words) -> Floats:
    """Standard normal values, for points that lie beyond the edge of the layer above theirs."""
    shares, fresh = (((words(len(points)) >> 12) + (2**51 + 0.5)) * 2.0**-52 for _ in range(2))
    low, high, density = (
        np.exp(-(x**2) / 2) for x in (edges()[layers], edges()[layers + 1], points)
    )
    is_tail, is_under = layers == 0, low + shares * (high - low) < density
    # A point above the density is replaced by a new value, and any exact method may give that.
    drawn = torch.special.ndtri(
        torch.from_numpy(fresh * np.where(is_tail, _TAIL_CHANCE, 1))
    ).numpy()
    return np.where(is_tail, np.copysign(drawn, points), np.where(is_under, points, drawn))
