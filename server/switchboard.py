"""The gRPC service: one stream for each client, all on one event loop."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from umbel.common import wire
from umbel.common import wire_pb2 as pb
from umbel.common.errors import PayloadError, listing

log = logging.getLogger(__name__)

Stream = grpc.aio.ServicerContext[pb.Frame, pb.Frame]


class UnavailableError(Exception):
    """No reply will come."""


@dataclass
class _Errand:
    """A message that awaits its reply. It is sent again if its client reconnects."""

    cid: int
    parcel: wire.Parcel
    reply: wire.Assembly | None = None
    failure: str | None = None


@dataclass
class _Line:
    process: int
    task: "asyncio.Task[object] | None"
    # Ids of errands, and control frames.
    outbox: asyncio.Queue[int | pb.Frame] = field(default_factory=asyncio.Queue)


class Switchboard:
    """Every method runs on the event loop, so nothing here needs a lock."""

    def __init__(
        self, clients: int, rejoin_s: float, count: Callable[[int, int, int], None]
    ) -> None:
        """`count` is told a client id, bytes up and bytes down."""
        self.spool_folder: str | None = None
        self._clients, self._rejoin_s, self._count = clients, rejoin_s, count
        self._lines: dict[int, _Line] = {}
        self._errands: dict[int, _Errand] = {}
        self._left_at: dict[int, float] = {}
        self._end: pb.Frame | None = None
        self._changed = asyncio.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        method = grpc.stream_stream_rpc_method_handler(
            self._join,
            pb.Frame.FromString,
            pb.Frame.SerializeToString,
        )
        return grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: method})

    async def connected(self) -> list[int]:
        return sorted(self._lines)

    async def gather(self, timeout: float | None = None) -> None:
        """Wait until every client is connected, saying who is missing."""
        deadline = None if timeout is None else time.monotonic() + timeout
        said, said_at = None, -float("inf")
        while missing := [cid for cid in range(self._clients) if cid not in self._lines]:
            now = time.monotonic()
            if deadline is not None and now > deadline:
                return
            if now - said_at > (1 if missing != said else 60):
                counts = f"{len(missing)} of {self._clients}"
                log.info("Waiting for %s clients; missing: --cid %s", counts, listing(missing))
                said, said_at = missing, now
            await self._until_change(now + 0.5)

    async def post(self, cid: int, parcel: wire.Parcel) -> None:
        self._errands[parcel.id] = _Errand(cid, parcel)
        if cid in self._lines:
            self._lines[cid].outbox.put_nowait(parcel.id)
        else:
            self._left_at.setdefault(cid, time.monotonic())

    async def collect(self, message_id: int, deadline: float | None) -> wire.Assembly | None:
        while (errand := self._errands.get(message_id)) is not None:
            now, left_at = time.monotonic(), self._left_at.get(errand.cid)
            if errand.reply is not None:
                return self._errands.pop(message_id).reply
            if left_at is not None and now > left_at + self._rejoin_s:
                errand.failure = f"disconnected for more than {self._rejoin_s:g} s"
            if errand.failure is not None:
                raise UnavailableError(self._errands.pop(message_id).failure)
            if deadline is not None and now > deadline:
                break
            await self._until_change(min(now + 0.5, deadline or float("inf")))
        return None

    async def cancel(self, message_id: int) -> None:
        if (errand := self._errands.pop(message_id, None)) is None:
            return
        if errand.reply is not None:
            errand.reply.file.close()
        elif errand.cid in self._lines:
            self._lines[errand.cid].outbox.put_nowait(pb.Frame(cancel=message_id))

    async def end(self, failure: str, patience_s: float) -> None:
        """Tell the clients that the run is over, and give them time to hang up."""
        self._errands.clear()
        self._end = pb.Frame(end=pb.End(failure=failure))
        for line in self._lines.values():
            line.outbox.put_nowait(self._end)
        deadline = time.monotonic() + patience_s
        while self._lines and time.monotonic() < deadline:
            await self._until_change(deadline)

    async def hush(self) -> None:
        """Stop reporting departures: the server itself is going."""
        self._lines.clear()

    async def _until_change(self, deadline: float) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())

    async def _join(self, _: object, stream: Stream) -> None:
        first = await stream.read()
        if not isinstance(first, pb.Frame):
            return
        cid = first.hello.cid
        if (refusal := self._refusal(first.hello)) is not None:
            log.warning("Refused a client: %s", refusal)
            await stream.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        line = self._admit(first.hello)
        sender = asyncio.create_task(self._send(cid, line, stream))
        try:
            await self._receive(cid, stream)
        except (PayloadError, OSError) as error:
            log.warning("Cannot take client %d's reply: %s", cid, error)
            for errand in self._errands.values():
                if errand.cid == cid:
                    errand.failure = f"its reply could not be taken: {error}"
        finally:
            sender.cancel()
            if self._lines.get(cid) is line:
                del self._lines[cid]
                self._left_at[cid] = time.monotonic()
                if self._end is None:
                    log.warning("Client %d left; it has %g s to rejoin", cid, self._rejoin_s)
            self._changed.set()

    def _refusal(self, hello: pb.Hello) -> str | None:
        if hello.version != wire.VERSION:
            return (
                f"the client speaks protocol {hello.version} and the server {wire.VERSION}; "
                "install the same release of Umbel on both"
            )
        if hello.cid >= self._clients:
            return f"--cid {hello.cid} is out of range; this run has ids 0 to {self._clients - 1}"
        if hello.cid in self._lines and self._lines[hello.cid].process != hello.process:
            return (
                f"--cid {hello.cid} is already connected; give each client an id of its own, "
                "or, if that machine has just frozen or lost power, try again in 40 s"
            )
        return None

    def _admit(self, hello: pb.Hello) -> _Line:
        if (stale := self._lines.get(hello.cid)) is not None and stale.task is not None:
            stale.task.cancel()
        line = self._lines[hello.cid] = _Line(hello.process, asyncio.current_task())
        line.outbox.put_nowait(
            pb.Frame(hello=pb.Hello(version=wire.VERSION, clients=self._clients))
        )
        for message_id, errand in self._errands.items():
            if errand.cid == hello.cid and errand.reply is None:
                line.outbox.put_nowait(message_id)
        if self._end is not None:
            line.outbox.put_nowait(self._end)
        self._left_at.pop(hello.cid, None)
        log.info("Client %d joined (%d of %d)", hello.cid, len(self._lines), self._clients)
        self._changed.set()
        return line

    async def _send(self, cid: int, line: _Line, stream: Stream) -> None:
        # A failed write means a broken stream, which the reading side notices and deals with.
        with suppress(Exception):
            while True:
                item = await line.outbox.get()
                if isinstance(item, pb.Frame):
                    await stream.write(item)
                elif item in self._errands:
                    await self._send_parcel(cid, self._errands[item].parcel, stream)

    async def _send_parcel(self, cid: int, parcel: wire.Parcel, stream: Stream) -> None:
        self._count(cid, 0, wire.wire_size(parcel.start))
        for frame in parcel.frames():
            await stream.write(frame)

    async def _receive(self, cid: int, stream: Stream) -> None:
        assembly = None
        while isinstance(frame := await stream.read(), pb.Frame):
            if frame.HasField("start") and self._awaits(cid, frame.start.id):
                # Replies wait for their turn on disk, so memory does not grow with the cohort.
                spool = tempfile.SpooledTemporaryFile(2**16, dir=self.spool_folder)  # noqa: SIM115
                assembly = wire.Assembly(frame.start, spool)
            if assembly is not None and assembly.add(frame.data):
                self._count(cid, wire.wire_size(assembly.start), 0)
                if self._awaits(cid, assembly.start.id):
                    self._errands[assembly.start.id].reply = assembly
                    self._changed.set()
                assembly = None

    def _awaits(self, cid: int, message_id: int) -> bool:
        errand = self._errands.get(message_id)
        return errand is not None and errand.cid == cid and errand.reply is None
