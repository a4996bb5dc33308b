"""The client's end of compression and masks: following the global model, and packing updates."""

from dataclasses import replace

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from umbel.common import codecs
from umbel.common.codecs.matrices import Layers
from umbel.common.codecs.shared_basis import Basis
from umbel.common.config import compression as schema
from umbel.common.errors import PayloadError, UndecodableError
from umbel.common.protocol import jobs, packed
from umbel.common.protocol.arrays import to_tensors
from umbel.common.protocol.flower_internals import read_once
from umbel.common.protocol.jobs import OutOfDateError
from umbel.common.protocol.packed import Kind, Mode, Piece, Replica
from umbel.common.tensors.layout import Layout, Snapshot
from umbel.common.tensors.masks import Mask, kept_values, masked, spread
from umbel.common.tensors.storage import Tree
from umbel.common.training.assignment import Download, Upload


class ModelTransfer:
    def __init__(
        self,
        layout: Layout,
        codec: schema.Codec,
        initial: Tensor | None,
        basis: Basis | None = None,
    ) -> None:
        """`initial` is the run's first model, if the client could build it from the seed.

        `basis` is the first shared basis, if the run has one.
        """
        self._layout, self._codec, self._basis = layout, codec, basis
        self._initial = torch.zeros(layout.size, dtype=layout.dtype) if initial is None else initial

    def receive(
        self, content: RecordDict, state: Tree, ticket: jobs.Ticket | None = None
    ) -> Download:
        if packed.PACKED not in content:
            record, layout = jobs.record(content, jobs.ARRAYS, ArrayRecord), self._layout
            model = read_once(
                record, self, lambda: layout.snapshot(to_tensors(record, layout.travelling))
            )
            return Download(model, None, False, state, ticket)
        try:
            return replace(self._follow(content, dict(state)), ticket=ticket)
        except UndecodableError:
            raise
        except PayloadError as error:
            # Whether the payload or the state is at fault, a full job mends it.
            if jobs.Ticket.read(content).full:
                raise
            raise OutOfDateError from error

    def send(self, reply: RecordDict, download: Download, upload: Upload, seed: int) -> Tree:
        """Pack the update into the reply, and return what to remember if the server accepts it."""
        trained, mask = upload.model, upload.mask
        start = download.model.weights.to(trained.weights.device)
        if upload.is_whole:
            # A lattice gets the bits to be decoded near the download.
            piece = Piece(Kind.NEAR, codecs.encode(self._codec, trained.weights, seed, start))
            packed.write_pieces(reply, [piece], self._layout, trained.buffers)
            return {}
        pieces, state = [], Tree()
        if upload.is_new_mask and mask is not None:
            state["own_mask"] = codecs.encode_mask(mask)
            pieces.append(Piece(Kind.OWN_MASK, state["own_mask"]))
        delta = trained.weights - start
        if (residual := download.state.get("residual")) is not None:
            delta += residual.to(delta.device)
        values = kept_values(delta, mask)
        layers = Layers(self._layout.shapes, None if mask is None else mask.cpu())
        # The server decodes the change against zero: the same as the model against its own.
        zeros = values.new_zeros(()).expand(len(values))
        payload = codecs.encode(self._codec, values, seed, zeros, layers)
        if self._codec.error_feedback:
            state["residual"] = spread(codecs.subtract(payload, values.cpu(), layers), mask)
        pieces.append(Piece(Kind.ADD, payload))
        packed.write_pieces(reply, pieces, self._layout, trained.buffers)
        return state

    def _follow(self, content: RecordDict, state: Tree) -> Download:
        pieces, buffers = packed.read_pieces(content, self._layout)
        expected = jobs.receipt(content).get(packed.EXPECT)
        if not isinstance(expected, list) or len(expected) != 2 or expected[0] not in list(Mode):
            raise PayloadError("the job does not say what its download leads to")
        mode = Mode(int(expected[0]))
        if pieces and pieces[0].kind == Kind.OWN_MASK:
            state["own_mask"] = pieces.pop(0).payload
        own, shared = self._stored_mask(state, "own_mask"), self._stored_mask(state, "mask")
        replica = Replica(
            state.get("model", self._initial),
            own if own is not None and mode == Mode.WHOLE else shared,
            self._layout.shapes,
            self._basis.restored(state["basis"])
            if self._basis and "basis" in state
            else self._basis,
        ).follow(pieces)
        if replica.checksum(mode) != expected[1]:
            raise PayloadError("the download did not lead to the server's model")
        if mode != Mode.WHOLE:
            state["model"] = replica.weights
        if replica.basis:
            state["basis"] = replica.basis.payload()
        if own is None and replica.mask is not None and replica.mask is not shared:
            state["mask"] = codecs.encode_mask(replica.mask)
        mask = replica.mask if own is None else own
        weights = self._layout.round_to_types(masked(replica.weights, mask).clone())
        return Download(Snapshot(weights, buffers), mask, True, state, basis=replica.basis)

    def _stored_mask(self, state: Tree, key: str) -> Mask:
        return codecs.decode_mask(state[key], self._layout.size) if key in state else None
