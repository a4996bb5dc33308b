"""The gRPC service: one stream for each client, all on one event loop."""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import grpc

from umbel.common import wire
from umbel.common import wire_pb2 as pb
from umbel.common.errors import PayloadError, RunError, listing
from umbel.server.audit import Audit
from umbel.server.gate import Caller, Gate, Stream
from umbel.server.line import Errand, Line, Seat
from umbel.server.runtime import Standing

log = logging.getLogger(__name__)

_HELLO_S = 30.0
_REVIEW_S = 1.0


class Switchboard:
    """Every method runs on the event loop, so nothing here needs a lock."""

    def __init__(
        self,
        clients: int,
        gate: Gate,
        patience: tuple[float, float],
        count: Callable[[int, int, int], None],
    ) -> None:
        """`patience` is for an absent and for a stuck client. `count` takes id, up and down."""
        self.spool_folder: str | None = None
        self.audit = Audit()
        self._clients, self._gate, self._count = clients, gate, count
        self._rejoin_s, self._stall_s = patience
        self._process = secrets.randbits(63) + 1
        self._seats: defaultdict[int, Seat] = defaultdict(Seat)
        self._end: pb.Frame | None = None
        self._is_going = False
        self._fault: RunError | None = None
        self._changed = asyncio.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        method = grpc.stream_stream_rpc_method_handler(
            self._join, pb.Frame.FromString, pb.Frame.SerializeToString
        )
        return grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: method})

    async def connected(self) -> list[int]:
        return sorted(line.caller.cid for line in self._lines())

    async def gather(self, least: int, timeout: float) -> list[int]:
        """Wait until this many clients are connected, saying who is missing. Returns those."""
        deadline = time.monotonic() + timeout
        said, said_at = None, -math.inf
        while True:
            missing = [cid for cid in range(self._clients) if not self._seats[cid].line]
            if self._clients - len(missing) >= least or (now := time.monotonic()) > deadline:
                return missing
            if now - said_at > (1 if missing != said else 60):
                counts = f"{len(missing)} of {self._clients}"
                log.info("Waiting for %s clients; missing: --cid %s", counts, listing(missing))
                said, said_at = missing, now
            await self._until_change(now + 0.5)

    async def go_on_without(self, cids: list[int]) -> None:
        """These have had their time, so that no round waits for them until they come."""
        for cid in cids:
            if not self._seats[cid].line:
                self._seats[cid].left_at = -math.inf

    async def post(self, cid: int, errand: Errand) -> None:
        seat = self._seats[cid]
        if not any(other.is_open for other in seat.errands.values()):
            seat.active_at = time.monotonic()
        seat.errands[errand.parcel.id] = errand
        if seat.line:
            seat.line.outbox.put_nowait(errand.parcel.id)
        elif seat.left_at is None:
            seat.left_at = time.monotonic()

    async def watch(self, asked: dict[int, int], deadline: float) -> dict[int, Standing]:
        """Wait until one of these messages is no longer pending. `asked` gives their clients."""
        while True:
            if self._fault:
                raise self._fault
            found = {
                message_id: self._standing(cid, message_id) for message_id, cid in asked.items()
            }
            if (now := time.monotonic()) >= deadline or set(found.values()) != {Standing.PENDING}:
                return found
            await self._until_change(min(now + 0.25, deadline))

    async def collect(self, cid: int, message_id: int) -> wire.Assembly | str:
        """The reply, or why there is none. Either way, the message is done with."""
        seat = self._seats[cid]
        errand = seat.errands.pop(message_id)
        if errand.reply is not None:
            return errand.reply
        if seat.line:
            seat.line.withdraw(message_id)
        return errand.failure or self._absence(seat) or "no reply came"

    async def review_certificates(self) -> None:
        """Put out, for as long as the server runs, whoever is revoked or has expired."""
        while True:
            await asyncio.sleep(_REVIEW_S)
            self._gate.read_revocations()
            for line in self._lines():
                if refusal := self._gate.certificate_refusal(line.caller):
                    line.dismiss(refusal)

    async def end(self, failure: str, patience_s: float) -> None:
        """Tell the clients that the run is over, and give them time to hang up."""
        self._end = pb.Frame(end=pb.End(failure=failure))
        for seat in self._seats.values():
            if seat.line:
                for message_id in seat.errands:
                    seat.line.withdraw(message_id)
                seat.line.outbox.put_nowait(self._end)
            seat.errands.clear()
        deadline = time.monotonic() + patience_s
        while self._lines() and time.monotonic() < deadline:
            await self._until_change(deadline)

    async def hush(self) -> None:
        """Stop warning of departures: the server itself is going."""
        self._is_going = True

    def _lines(self) -> list[Line]:
        return [seat.line for seat in self._seats.values() if seat.line]

    def _standing(self, cid: int, message_id: int) -> Standing:
        seat = self._seats[cid]
        if not seat.errands[message_id].is_open:
            return Standing.READY
        return Standing.ABSENT if self._absence(seat) else Standing.PENDING

    def _absence(self, seat: Seat) -> str | None:
        now = time.monotonic()
        if seat.left_at == -math.inf:
            return "it has not joined"
        if seat.left_at is not None and now > seat.left_at + self._rejoin_s:
            return f"disconnected for more than {self._rejoin_s:g} s"
        if seat.line and now > seat.active_at + self._stall_s:
            return f"connected, but without progress for {self._stall_s:g} s (deployment.stall_s)"
        return None

    async def _until_change(self, deadline: float) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())

    async def _join(self, _: object, stream: Stream) -> None:
        try:
            first = await asyncio.wait_for(stream.read(), _HELLO_S)
        except Exception:  # Silence, or bytes that are no frame.
            return
        if not isinstance(first, pb.Frame):
            return
        caller, hello = Caller.of(first.hello, stream), first.hello
        refusal = self._gate.refusal(caller, hello) or self._duplicate(caller, hello)
        refusal = refusal or await self._serve(self._admit(caller, hello), stream)
        if refusal:
            log.warning("Refused a client at %s: %s", caller.address, refusal)
            self.audit.record("refused", **caller.facts, reason=refusal)
            await stream.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)

    def _duplicate(self, caller: Caller, hello: pb.Hello) -> str | None:
        """With a certificate, a client that has restarted may take its own place at once."""
        line = self._seats[caller.cid].line
        if line is None or line.process == hello.process or caller.certificate:
            return None
        return (
            f"--cid {hello.cid} is already connected; give each client an id of its own, "
            "or, if that machine has just frozen or lost power, try again in 40 s"
        )

    def _admit(self, caller: Caller, hello: pb.Hello) -> Line:
        cid, seat = caller.cid, self._seats[caller.cid]
        if seat.line:
            is_same = seat.line.process == hello.process
            seat.line.dismiss("" if is_same else f"another process has joined as --cid {cid}")
        line = seat.line = Line(caller, hello.process, seat, partial(self._count, cid))
        seat.left_at, seat.active_at = None, time.monotonic()
        welcome = pb.Hello(version=wire.VERSION, clients=self._clients, process=self._process)
        line.outbox.put_nowait(pb.Frame(hello=welcome))
        held = set(hello.held if hello.server == self._process else ())
        wanted = [message_id for message_id, errand in seat.errands.items() if errand.is_open]
        for message_id in held.difference(wanted):
            line.withdraw(message_id)
        for message_id in wanted:
            if message_id not in held:
                line.outbox.put_nowait(message_id)
        if self._end is not None:
            line.outbox.put_nowait(self._end)
        log.info("Client %d joined (%d of %d)", cid, len(self._lines()), self._clients)
        self.audit.record("joined", **caller.facts)
        self._changed.set()
        return line

    async def _serve(self, line: Line, stream: Stream) -> str:
        """Until the connection ends. Returns why the server ended it, if it did."""
        cid, seat = line.caller.cid, self._seats[line.caller.cid]
        tasks = [
            asyncio.create_task(work) for work in (line.send(stream), self._read(line, stream))
        ]
        try:
            return await line.dismissal
        finally:
            for task in tasks:
                task.cancel()
            if seat.line is line:
                seat.line, seat.left_at = None, time.monotonic()
                if self._end is None and not self._is_going:
                    log.warning("Client %d left; it has %g s to rejoin", cid, self._rejoin_s)
            self.audit.record("left", **line.caller.facts)
            self._changed.set()

    async def _read(self, line: Line, stream: Stream) -> None:
        try:
            await line.receive(stream, lambda: self.spool_folder, self._changed.set)
        except PayloadError as error:
            for errand in self._seats[line.caller.cid].errands.values():
                if errand.is_open:
                    errand.failure = str(error)
            line.dismiss(f"--cid {line.caller.cid} broke the protocol: {error}")
        except OSError as error:
            where = self.spool_folder or "the temporary folder"
            self._fault = RunError(f"cannot keep a reply in {where}: {error.strerror}")
        except Exception as error:  # gRPC raises several kinds for a stream that broke.
            log.debug("Client %d's stream broke: %r", line.caller.cid, error)
        finally:
            line.dismiss("")
