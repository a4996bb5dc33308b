"""Codecs turn a vector of weights, or of their changes, into bytes and back.

A payload is a tag for its codec, the count of values, the codec's body, and a CRC-32. It describes
itself, so a receiver needs no settings: only the count that it expects, and the layers that the
values belong to.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from umbel.common.codecs import floats, lattice, low_rank, own, positions, qsgd, topk
from umbel.common.codecs.bits import Body, Reader
from umbel.common.codecs.matrices import Layers
from umbel.common.config import compression as schema
from umbel.common.errors import PayloadError

_HEADER, _TRAILER = struct.Struct("<BI"), struct.Struct("<I")
_FLOATS, _QSGD, _LATTICE, _TOP_K, _MASK, _OWN, _LOW_RANK, BASIS, IN_BASIS = range(9)
_DECODERS: dict[int, Callable[[Reader, int, Tensor | None, Layers], Tensor]] = {
    _FLOATS: lambda reader, count, *_: floats.decode(reader, count),
    _QSGD: lambda reader, count, *_: qsgd.decode(reader, count),
    _LATTICE: lambda reader, count, reference, _: lattice.decode(reader, count, reference),
    _TOP_K: lambda reader, count, *_: topk.decode(reader, count),
    _OWN: lambda reader, count, *_: own.decode(reader, count),
    _LOW_RANK: lambda reader, count, reference, layers: low_rank.decode(reader, layers),
}
# Beyond this, a bucket's range or norm could overflow.
_LARGEST = 1e30
# A payload of this size takes about a megabyte, once decoded.
_MOST_REMEMBERED = 2**16


def encode(
    codec: schema.Codec,
    values: Tensor,
    seed: int = 0,
    reference: Tensor | None = None,
    layers: Layers | None = None,
) -> bytes:
    """Encode a vector on its own device. What a codec cannot represent, such as NaN, goes exactly.

    `reference` is what the receiver will decode against, if the sender knows it. The lattice then
    takes as many more bits as the decoding needs. Without `layers`, the values are one flat tensor.
    """
    # MPS has no float64, which the codecs use for sums and for the lattice.
    values = values.detach().cpu() if values.device.type == "mps" else values.detach()
    tag, body = _FLOATS, None
    if len(values) and not isinstance(codec, schema.Identity):
        low, high = values.aminmax()
        if (largest := float(torch.maximum(-low, high))) < _LARGEST:
            layers = layers or Layers((values.shape,))
            tag, body = _encode_lossily(codec, values, largest, seed, reference, layers)
    if body is None:
        tag, body = _FLOATS, floats.encode(values, values.dtype)
    return seal(tag, len(values), body)


def decode(
    payload: bytes, count: int, reference: Tensor | None = None, layers: Layers | None = None
) -> Tensor:
    """Decode `count` values, on the CPU. A lattice is decoded against `reference`, or zero."""
    tag, reader = _unseal(payload, count)
    if tag not in _DECODERS:
        raise PayloadError(f"the payload names an unknown codec, {tag}")
    values = _DECODERS[tag](reader, count, reference, layers or Layers((torch.Size([count]),)))
    reader.finish()
    return values


def added(payloads: Sequence[bytes], held: Tensor, layers: Layers) -> Tensor:
    """`held` plus each payload's decoded values in turn, to the bit."""
    total, was_sparse = held, False
    for payload in payloads:
        if is_sparse := _is_sparse(payload):
            where, kept = _sparse(payload, len(held))
            # Adding the zeros would turn any -0 into 0, and a checksum would tell.
            total = total if was_sparse else total + 0.0
            total.numpy()[where.numpy()] += kept.to(held.dtype).numpy()
        else:
            total = decode(payload, len(held), layers=layers).to(held.dtype).add_(total)
        was_sparse = is_sparse
    return total


def subtract(payload: bytes, values: Tensor, layers: Layers) -> Tensor:
    """Take the decoded values from `values`, in place."""
    if not _is_sparse(payload):
        return values.sub_(decode(payload, len(values), layers=layers))
    where, kept = topk.decode_sparse(_unseal(payload, len(values))[1], len(values))
    values.numpy()[where.numpy()] -= kept.numpy()
    return values


def _is_sparse(payload: bytes) -> bool:
    return payload[:1] == bytes([_TOP_K]) and len(payload) <= _MOST_REMEMBERED


@lru_cache(maxsize=64)
def _sparse(payload: bytes, count: int) -> tuple[Tensor, Tensor]:
    """Simulated clients catch up by the same steps, one after another."""
    return topk.decode_sparse(_unseal(payload, count)[1], count)


def most_bytes(count: int) -> int:
    """The dearest honest payload: a float64 value, its position and two bucket scales, for each."""
    return 16 * count + 8192


def encode_mask(mask: Tensor) -> bytes:
    return seal(_MASK, len(mask), positions.encode_mask(mask.cpu().numpy()))


def decode_mask(payload: bytes, count: int) -> Tensor:
    reader = unseal_as(_MASK, payload, count)
    mask = positions.decode_mask(reader, count)
    reader.finish()
    return torch.from_numpy(mask)


def _encode_lossily(
    codec: schema.Codec,
    values: Tensor,
    largest: float,
    seed: int,
    reference: Tensor | None,
    layers: Layers,
) -> tuple[int, Body | None]:
    if isinstance(codec, schema.Fp16 | schema.Bf16):
        dtype = torch.float16 if isinstance(codec, schema.Fp16) else torch.bfloat16
        return _FLOATS, floats.encode(values, dtype) if largest <= torch.finfo(dtype).max else None
    if isinstance(codec, schema.OwnCodec):
        return _OWN, own.encode(codec, values, seed)
    if isinstance(codec, schema.LowRank):
        body = low_rank.encode(codec, values, layers, seed)
        # Factors take no less room under a mask, which may leave only a few values.
        return _LOW_RANK, body if sum(map(len, body)) < values.nbytes else None
    generator = torch.Generator(values.device).manual_seed(seed)
    if isinstance(codec, schema.Qsgd):
        return _QSGD, qsgd.encode(
            values, codec.level_count, codec.norm == "l2", codec.bucket, generator
        )
    if isinstance(codec, schema.Lattice):
        return _LATTICE, lattice.encode(codec, values, largest, generator, reference)
    assert isinstance(codec, schema.TopK)
    return _TOP_K, topk.encode(codec, values, generator)


def seal(tag: int, count: int, body: Body) -> bytes:
    parts, checksum = [_HEADER.pack(tag, count), *body], 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, _TRAILER.pack(checksum)])


def unseal_as(tag: int, payload: bytes, count: int) -> Reader:
    found, reader = _unseal(payload, count)
    if found != tag:
        kind = {_MASK: "a mask", BASIS: "a basis", IN_BASIS: "a change within a basis"}[tag]
        raise PayloadError(f"the payload is not {kind}")
    return reader


def _unseal(payload: bytes, count: int) -> tuple[int, Reader]:
    reader = Reader(memoryview(payload)[: -_TRAILER.size])
    tag, declared = reader.unpack(_HEADER)
    if declared != count:
        raise PayloadError(f"the payload declares {declared} values, not {count}")
    if len(payload) > most_bytes(count):
        raise PayloadError(f"the payload of {len(payload)} bytes is too long for {count} values")
    if _TRAILER.pack(zlib.crc32(reader.whole)) != payload[-_TRAILER.size :]:
        raise PayloadError("the payload is truncated or corrupt")
    return tag, reader
