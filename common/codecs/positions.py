"""Sorted positions, coded close to their entropy.

Each gap between positions is split like a float, into a symbol for its three leading bits, which is
Huffman-coded, and the bits below, which are close to uniform and travel as they are. The code fits
itself to the gaps, so clustered positions cost less than scattered ones.
"""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from umbel.common.codecs.bits import Body, Reader
from umbel.common.errors import PayloadError

_HEADER = struct.Struct("<II")
_RAW_DEFLATE = -15


def encode(positions: NDArray[np.int64]) -> Body:
    gaps = (np.diff(positions, prepend=-1) - 1).astype(np.uint32)
    low_bits = np.maximum(np.frexp(gaps)[1] - 3, 0).astype(np.uint8)
    symbols = (4 * low_bits + (gaps >> low_bits)).astype(np.uint8)
    coder = zlib.compressobj(9, zlib.DEFLATED, _RAW_DEFLATE, 8, zlib.Z_HUFFMAN_ONLY)
    coded = coder.compress(symbols.data) + coder.flush()
    planes = [np.empty(0, np.uint8)]
    while len(longer := np.flatnonzero(low_bits > 0)):
        gaps, low_bits = gaps.take(longer), low_bits.take(longer) - 1
        planes.append((gaps >> low_bits & 1).astype(np.uint8))
    return [
        _HEADER.pack(len(positions), len(coded)),
        coded,
        np.packbits(np.concatenate(planes)).data,
    ]


def decode(reader: Reader, limit: int) -> NDArray[np.int64]:
    """Positions below `limit`, in rising order."""
    count, coded_size = reader.unpack(_HEADER)
    if count > min(limit, 8 * coded_size):
        raise PayloadError(f"the payload declares {count} positions, which cannot be")
    try:
        raw = zlib.decompressobj(_RAW_DEFLATE).decompress(reader.take(coded_size), count + 1)
    except zlib.error:
        raw = b"\xff"
    symbols = np.frombuffer(raw, np.uint8)
    if len(symbols) != count or symbols.max(initial=0) >= 4 * 31:
        raise PayloadError("the payload's positions are corrupt")
    low_bits = np.maximum(symbols >> 2, 1) - 1
    gaps = (symbols - 4 * low_bits).astype(np.int64)
    bits = np.unpackbits(np.frombuffer(reader.take(-(-int(low_bits.sum()) // 8)), np.uint8))
    rows, plane = np.flatnonzero(low_bits > 0), 0
    while len(rows):
        gaps[rows] = gaps.take(rows) << 1 | bits[: len(rows)]
        bits, plane = bits[len(rows) :], plane + 1
        rows = rows.compress(low_bits.take(rows) > plane)
    if gaps.sum(dtype=np.float64) + count > limit:
        raise PayloadError("the payload's positions run past the end")
    gaps[1:] += 1
    positions: NDArray[np.int64] = np.cumsum(gaps, out=gaps)
    return positions


def encode_mask(mask: NDArray[np.bool_]) -> Body:
    """The positions at which the mask flips, or those of its rarer value: whichever is shorter."""
    mostly_set = 2 * np.count_nonzero(mask) > len(mask)
    forms = {int(mostly_set): mask ^ mostly_set, 2: np.diff(mask, prepend=False)}
    bodies: list[Body] = [
        [bytes([form]), *encode(np.flatnonzero(marks))] for form, marks in forms.items()
    ]
    return min(bodies, key=lambda body: sum(map(len, body)))


def decode_mask(reader: Reader, count: int) -> NDArray[np.bool_]:
    if (form := reader.take(1)[0]) > 2:
        raise PayloadError("the payload names an unknown form of mask")
    positions = decode(reader, count)
    marks = np.zeros(count, bool)
    marks[positions] = True
    return np.logical_xor.accumulate(marks) if form == 2 else marks ^ bool(form)
