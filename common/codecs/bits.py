"""Packing small integers into bytes, and reading a payload within its bounds."""

import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.common.errors import PayloadError
from umbel.common.tensors.raw import check_bools, over_bytes, raw_bytes

Body = list[bytes | memoryview]
# Codecs work on this many values at a time, which bounds their memory and stays in the cache.
BLOCK = 2**16

# For a 64-bit word in lanes of 16, 32 and 64 bits: a half lane's width, and a 1 in each lane.
_LANES = ((8, 0x0001000100010001), (16, 0x0000000100000001), (32, 1))


class Reader:
    def __init__(self, data: memoryview) -> None:
        self.whole = self._rest = data

    def require(self, size: int) -> None:
        """Check that bytes are there, before allocating what they will fill."""
        if size > len(self._rest):
            raise PayloadError("the payload is truncated or corrupt")

    def take(self, size: int) -> memoryview:
        self.require(size)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def rest(self) -> memoryview:
        return self.take(len(self._rest))

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def tensor(self, count: int, dtype: torch.dtype) -> Tensor:
        # Copied as bytes first, as the values need not be aligned within the payload.
        raw = over_bytes(self.take(count * dtype.itemsize), torch.uint8).clone()
        if dtype == torch.bool:
            check_bools(raw)
        return raw.view(dtype) if count else torch.empty(0, dtype=dtype)

    def finish(self) -> None:
        if len(self._rest):
            raise PayloadError("the payload has bytes left over")


def pack(codes: Tensor, bits: int) -> Body:
    """The low bits of integers: a plane for each whole byte, then the rest, 8 codes a group."""
    if bits == 1 and codes.is_cpu:  # The same bytes, far sooner.
        return [np.packbits(codes.numpy() & 1, bitorder="little").data]
    planes = [(codes >> shift if shift else codes).to(torch.uint8) for shift in range(0, bits, 8)]
    if width := bits % 8:
        words = torch.nn.functional.pad(planes[-1] & (2**width - 1), (0, -len(codes) % 8))
        words = words.view(torch.int64) if len(codes) else words.long()
        for step, (half, ones) in enumerate(_LANES):
            low = (2 ** (width << step) - 1) * ones
            words = (words & low) | ((words >> half) & low) << (width << step)
        planes[-1] = words.view(torch.uint8).view(-1, 8)[:, :width]
    return [raw_bytes(plane) for plane in planes]


def unpack(reader: Reader, count: int, bits: int) -> Tensor:
    if bits == 1:
        raw = np.frombuffer(reader.take(-(-count // 8)), np.uint8)
        return torch.from_numpy(np.unpackbits(raw, count=count, bitorder="little"))
    planes = [reader.tensor(count, torch.uint8) for _ in range(bits // 8)]
    if width := bits % 8:
        groups = reader.tensor(-(-count // 8) * width, torch.uint8).view(-1, width)
        words = torch.nn.functional.pad(groups, (0, 8 - width)).view(torch.int64)
        for step, (half, ones) in reversed(list(enumerate(_LANES))):
            low = (2 ** (width << step) - 1) * ones
            words = (words & low) | ((words >> (width << step)) & low) << half
        planes.append(words.view(torch.uint8).view(-1)[:count])
    codes = planes[0] if bits <= 8 else planes[0].int()
    for index, plane in enumerate(planes[1:], start=1):
        codes |= plane.int() << (8 * index)
    return codes
