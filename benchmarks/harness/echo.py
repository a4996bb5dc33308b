"""What both sides of the transport benchmark send, and how a server reports."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CLIENTS = 4
LAYERS = 45
MODEL_BYTES = LAYERS * 1_000_000


def layers() -> Iterator[NDArray[np.float32]]:
    """One at a time, so that making and checking the model add nothing to the peak memory."""
    rng = np.random.default_rng(0)
    return (rng.random((500, 500), np.float32) for _ in range(LAYERS))


def report(file: str, round_ends: list[float], final: Iterable[NDArray[np.float32]]) -> None:
    if not all(np.allclose(*pair, atol=1e-5) for pair in zip(final, layers(), strict=True)):
        raise RuntimeError("the mean of unchanged models is not the model")
    Path(file).write_text(json.dumps(round_ends))
