"""The client's end of the gRPC link. It only dials out."""

import io
import logging
import queue
import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc
from flwr.app import Context, Message, UserConfig
from flwr.clientapp import ClientApp

from umbel.client.hosting import client_context, failure_reply
from umbel.client.training import CancelledError
from umbel.common import wire
from umbel.common import wire_pb2 as pb
from umbel.common.address import DEFAULT_ADDRESS, Address, parse_address
from umbel.common.errors import InputError, PayloadError, RunError, one_line

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 2.0
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


def connect(
    app: ClientApp,
    cid: int,
    server: str = DEFAULT_ADDRESS,
    *,
    insecure: bool = False,
    wait_s: float = 3600.0,
    run_config: UserConfig | None = None,
    cancelled: threading.Event | None = None,
) -> None:
    """Answer a server's messages with any ClientApp, until the run ends.

    Waits up to `wait_s` for the server, at the start and whenever the link breaks. `cancelled` is
    set while the message being handled needs no reply any more, for apps that can stop early.
    """
    address = parse_address(server, insecure=insecure)
    hello = pb.Hello(version=wire.VERSION, cid=cid, process=secrets.randbits(64))
    context: Context | None = None
    pause, alone_since = 0.0, time.monotonic()
    while True:
        with _Link(address, hello, cancelled or threading.Event()) as link:
            if (welcome := link.welcome()) is not None:
                log.info("Client %d joined the server at %s", cid, address)
                context = context or client_context(cid, welcome.clients, run_config)
                if (end := link.serve(app, context)) is not None:
                    break
                pause, alone_since = 0.0, time.monotonic()
        if time.monotonic() - alone_since > wait_s:
            raise RunError(f"no server answered at {address} for {wait_s:g} s")
        if not pause:
            lost = "lost the server, and " if welcome else ""
            log.info("Client %d %sis waiting for a server at %s", cid, lost, address)
        pause = min(2 * pause or 0.1, _LONGEST_PAUSE_S)
        time.sleep(pause * random.uniform(0.5, 1))
    if end.failure:
        raise RunError(f"the server stopped the run: {one_line(end.failure)}")
    log.info("Client %d is done: the run has ended", cid)


class _Link:
    """One connection. A thread reads it, so that control frames arrive while the app trains."""

    def __init__(self, address: Address, hello: pb.Hello, cancelled: threading.Event) -> None:
        self._address, self._hello, self._cancelled = address, hello, cancelled
        self._outbox: queue.SimpleQueue[wire.Parcel | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[wire.Assembly | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._wanted: set[int] = set()
        self._current: int | None = None
        self._end: pb.End | None = None
        proxy = ("grpc.enable_http_proxy", int(not address.is_loopback))
        # Without a pool of its own, a new channel would inherit the last one's long backoff.
        options = [*wire.GRPC_OPTIONS, proxy, ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(str(address), options)
        join: Any = self._channel.stream_stream(
            f"/{wire.SERVICE}/{wire.METHOD}", pb.Frame.SerializeToString, pb.Frame.FromString
        )
        self._call = join(self._outgoing())
        self._reader = threading.Thread(target=self._read, daemon=True)

    def __enter__(self) -> "_Link":
        return self

    def __exit__(self, *_: object) -> None:
        self._outbox.put(None)
        self._channel.close()
        if self._reader.is_alive():
            self._reader.join()

    def welcome(self) -> pb.Hello | None:
        """The server's greeting, or None if no server is there."""
        try:
            first: pb.Frame | None = next(self._call, None)
        except grpc.RpcError:
            if self._call.code() in _REFUSALS:
                reason = one_line(self._call.details() or "")
                raise InputError(f"the server at {self._address} refused: {reason}") from None
            return None
        return first.hello if first is not None else None

    def serve(self, app: ClientApp, context: Context) -> pb.End | None:
        """Answer messages until the run ends or the link breaks."""
        self._reader.start()
        while (assembly := self._inbox.get()) is not None:
            with self._lock:
                if assembly.start.id not in self._wanted:
                    continue
                self._current = assembly.start.id
                self._cancelled.clear()
            try:
                message = assembly.open(context.node_id, is_reply=False)
            except PayloadError as error:
                raise RunError(f"the server sent a {error}") from None
            self._answer(app, message, context)
            self._withdraw(assembly.start.id)
        return self._end

    def _answer(self, app: ClientApp, message: Message, context: Context) -> None:
        message_id = int(message.metadata.message_id)
        started = time.perf_counter()
        try:
            reply = app(message, context)
            self._outbox.put(wire.pack(reply, message_id))
        except CancelledError:
            log.info("Client %d dropped a job that is no longer wanted", context.node_id)
        except Exception as error:
            self._outbox.put(wire.pack(failure_reply(message, error), message_id))
            if isinstance(error, InputError):
                # No later job can succeed. The server closes its end once it has read the reason.
                self._outbox.put(None)
                self._reader.join(timeout=5)
                raise
            unexpected = not isinstance(error, RunError | PayloadError)
            log.error("Client %d failed at a job: %s", context.node_id, error, exc_info=unexpected)
        else:
            if reply.has_content():
                kind, seconds = message.metadata.message_type, time.perf_counter() - started
                log.info("Client %d finished a job (%s) in %.2f s", context.node_id, kind, seconds)

    def _outgoing(self) -> Iterator[pb.Frame]:
        yield pb.Frame(hello=self._hello)
        while (parcel := self._outbox.get()) is not None:
            yield from parcel.frames()
            del parcel

    def _read(self) -> None:
        assembly = None
        with suppress(grpc.RpcError, PayloadError):
            for frame in self._call:
                if frame.HasField("end"):
                    self._end = frame.end
                    break
                if frame.HasField("cancel"):
                    self._withdraw(frame.cancel)
                    continue
                if frame.HasField("start"):
                    assembly = wire.Assembly(frame.start, io.BytesIO())
                if assembly is not None and assembly.add(frame.data):
                    with self._lock:
                        self._wanted.add(assembly.start.id)
                    self._inbox.put(assembly)
                    assembly = None
        for message_id in self._wanted.copy():
            self._withdraw(message_id)
        self._inbox.put(None)

    def _withdraw(self, message_id: int) -> None:
        with self._lock:
            self._wanted.discard(message_id)
            if message_id == self._current:
                self._cancelled.set()
