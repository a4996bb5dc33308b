"""Only the values of largest magnitude, exactly or quantized as far down as their signs."""

import math
import struct

import numpy as np
import torch
from torch import Tensor

from umbel.common.codecs import floats, positions, qsgd
from umbel.common.codecs.bits import Body, Reader, pack, unpack
from umbel.common.config import compression as schema
from umbel.common.errors import PayloadError
from umbel.common.tensors.masks import largest
from umbel.common.tensors.raw import raw_bytes

_HEADER = struct.Struct("<BI")
_EXACT = 32


def encode(codec: schema.TopK, values: Tensor, generator: torch.Generator) -> Body:
    # A zero needs no sending, and as a sign it would come back as large as its neighbours.
    chosen = largest(values, math.ceil(codec.keep * len(values) - 1e-9)).cpu().numpy()
    kept = values.take(torch.from_numpy(where := np.flatnonzero(chosen)).to(values.device))
    if not kept.all():
        kept, where = kept[kept != 0], where[(kept != 0).cpu().numpy()]
    body = [_HEADER.pack(codec.bits, codec.bucket), *positions.encode(where)]
    if codec.bits == _EXACT:
        return body + floats.encode(kept, kept.dtype)
    body += pack(kept < 0, 1)
    if codec.bits > 1:
        return body + qsgd.encode(kept.abs(), 2 ** (codec.bits - 1), False, codec.bucket, generator)
    means = (block.double().mean(1).float() for block in qsgd.in_buckets(kept.abs(), codec.bucket))
    return body + [raw_bytes(mean) for mean in means]


def decode(reader: Reader, count: int) -> Tensor:
    where, kept = decode_sparse(reader, count)
    return torch.zeros(count, dtype=kept.dtype).index_copy_(0, where, kept)


def decode_sparse(reader: Reader, count: int) -> tuple[Tensor, Tensor]:
    """The places, and the values there."""
    bits, bucket = reader.unpack(_HEADER)
    if bits < 1 or bucket < 1:
        raise PayloadError("the payload declares impossible bits or buckets")
    where = torch.from_numpy(positions.decode(reader, count))
    if bits == _EXACT:
        kept = floats.decode(reader, len(where))
    else:
        negative = unpack(reader, len(where), 1).bool()
        if bits > 1:
            kept = qsgd.decode(reader, len(where))
        else:
            means = reader.tensor(-(-len(where) // bucket), torch.float32)
            kept = torch.from_numpy(means.numpy().repeat(min(bucket, len(where)))[: len(where)])
        kept = torch.where(negative, -kept, kept)
    reader.finish()
    return where, kept
