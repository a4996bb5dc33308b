"""Randomness that nobody else can work out, for privacy noise and sampling.

Torch's CPU generator keeps only 32 bits of its seed, so even a secret seed could be searched for.
"""

import hashlib
import math
import os

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.tensors import ziggurat


class SecretStream:
    """AES-256 in counter mode, keyed by the operating system. A `seed` gives up the secrecy."""

    def __init__(self, seed: int | None = None) -> None:
        key = os.urandom(32) if seed is None else hashlib.sha256(str(seed).encode()).digest()
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._is_seeded = seed is not None

    def uniform(self, count: int) -> Tensor:
        """Float64 values strictly between 0 and 1."""
        return torch.from_numpy(((self.words(count).view("<u8") >> 12) + 0.5) * 2.0**-52)

    def seed(self) -> int:
        """For a generator whose draws need only be unknown, such as dropout's."""
        return int.from_bytes(self._cipher.update(bytes(8))) >> 1

    def normal(self, count: int, deviation: float = 1.0) -> Tensor:
        """Float64 values. Those of a seed are slower quantiles, so that stored runs repeat."""
        if self._is_seeded:
            return self.uniform(count).mul_(2).sub_(1).erfinv_().mul_(deviation * math.sqrt(2))
        return torch.from_numpy(ziggurat.normal(count, deviation, self.words))

    def words(self, count: int) -> NDArray[np.int64]:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<i8")
