"""Compressed or sparse models and updates in a message, and a client's copy of the global model."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from functools import reduce
from itertools import groupby
from typing import NamedTuple, Self

from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from umbel.common import codecs
from umbel.common.codecs.bits import Reader
from umbel.common.codecs.matrices import Layers, Shapes
from umbel.common.codecs.shared_basis import Basis
from umbel.common.errors import PayloadError
from umbel.common.protocol import jobs
from umbel.common.protocol.arrays import RAW
from umbel.common.protocol.flower_internals import new_array
from umbel.common.tensors.layout import Layout
from umbel.common.tensors.masks import Mask, count_kept, kept_values, masked, spread
from umbel.common.tensors.raw import Tensors, raw_bytes

PACKED = "umbel.z"
# In a job's UMBEL record: the download's Mode, and the checksum of the Replica that it leads to.
EXPECT = "expect"
# Roughly what a piece adds to a message's header.
_PIECE_HEADER = 32


class Mode(IntEnum):
    """How downloads work. In all but the first, the client keeps the model between jobs."""

    WHOLE = 0
    LATTICE = 1
    DIFFERENCES = 2


class Kind(StrEnum):
    MASK = "m"  # A new global mask.
    FLIP = "f"  # The places where the global mask changes.
    OWN_MASK = "o"  # The mask of this client alone.
    SET = "s"  # The kept weights.
    NEAR = "n"  # The kept weights, to be decoded against those held.
    ADD = "a"  # A change of the kept weights.
    BASIS = "q"  # The shared basis.
    TURN = "t"  # A change within the shared basis, from which the next basis follows.
    BUFFERS = "b"


class Piece(NamedTuple):
    kind: Kind
    payload: bytes


def cost(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.payload) + _PIECE_HEADER for piece in pieces)


def write_pieces(
    content: RecordDict, pieces: list[Piece], layout: Layout, buffers: Tensors
) -> None:
    """Buffers go along exactly, end to end, as the receiver knows their names and shapes."""
    if layout.buffers:
        raw = b"".join(raw_bytes(buffers[name]) for name in layout.buffers)
        pieces = [*pieces, Piece(Kind.BUFFERS, raw)]
    record = content[PACKED] = ArrayRecord()
    for index, (kind, payload) in enumerate(pieces):
        record[f"{kind}{index}"] = new_array("uint8", (len(payload),), RAW, payload)


def read_pieces(content: RecordDict, layout: Layout) -> tuple[list[Piece], Tensors]:
    record = jobs.record(content, PACKED, ArrayRecord)
    try:
        names = sorted(record, key=lambda name: int(name[1:]))
        pieces = [Piece(Kind(name[0]), record[name].data) for name in names]
    except ValueError:
        raise PayloadError("the message has a piece of an unknown kind") from None
    has_buffers = pieces and pieces[-1].kind == Kind.BUFFERS
    reader = Reader(memoryview(pieces.pop().payload if has_buffers else b""))
    buffers = {
        name: reader.tensor(entry.shape.numel(), entry.dtype).view(entry.shape)
        for name, entry in layout.buffers.items()
    }
    reader.finish()
    return pieces, buffers


@dataclass(frozen=True)
class Replica:
    """The global model as clients hold it. The server applies the same pieces to its own copy."""

    weights: Tensor
    mask: Mask = None
    shapes: Shapes = ()
    basis: Basis | None = None

    @property
    def layers(self) -> Layers:
        return Layers(self.shapes or (self.weights.shape,), self.mask)

    def apply(self, piece: Piece) -> Self:
        size, mask = len(self.weights), self.mask
        if piece.kind in (Kind.MASK, Kind.FLIP):
            marks = codecs.decode_mask(piece.payload, size)
            mask = marks if piece.kind == Kind.MASK else ~marks if mask is None else mask ^ marks
            return replace(self, weights=masked(self.weights, mask), mask=mask)
        if piece.kind in (Kind.BASIS, Kind.TURN):
            if self.basis is None:
                raise PayloadError("the download needs a shared basis, and this run has none")
            if piece.kind == Kind.BASIS:
                return replace(self, basis=self.basis.restored(piece.payload))
            change, basis = self.basis.follow(piece.payload)
            return replace(self, weights=masked(self.weights + change, mask), basis=basis)
        if piece.kind == Kind.ADD:
            return self._added([piece.payload])
        reference = kept_values(self.weights, mask) if piece.kind == Kind.NEAR else None
        values = codecs.decode(piece.payload, count_kept(mask, size), reference, self.layers)
        return replace(self, weights=spread(values.to(self.weights.dtype), mask))

    def follow(self, pieces: Iterable[Piece]) -> Self:
        """The same as applying each. A run of changes needs only one copy of the weights."""
        replica = self
        for kind, run in groupby(pieces, lambda piece: piece.kind):
            if kind == Kind.ADD:
                replica = replica._added([piece.payload for piece in run])
            else:
                replica = reduce(type(self).apply, run, replica)
        return replica

    def _added(self, payloads: list[bytes]) -> Self:
        values = codecs.added(payloads, kept_values(self.weights, self.mask), self.layers)
        return replace(self, weights=spread(values, self.mask))

    def checksum(self, mode: Mode) -> int:
        """Covers what the download builds on. Other payloads have checksums of their own."""
        checksum = 0 if self.mask is None else zlib.crc32(raw_bytes(self.mask))
        if mode == Mode.DIFFERENCES:
            checksum = zlib.crc32(raw_bytes(self.weights), checksum)
        if self.basis:
            # Not its last four bytes: data followed by its own CRC always has the same CRC.
            checksum = zlib.crc32(self.basis.payload()[:-4], checksum)
        return checksum | 2**31
