"""A Flower Grid whose nodes are `fl-client` processes."""

import asyncio
import errno
import socket
import threading
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from flwr.app import Error, Message, Metadata

from umbel.common import wire
from umbel.common.address import DEFAULT_ADDRESS, Address, parse_address
from umbel.common.errors import InputError, PayloadError
from umbel.common.flower_internals import NODE_UNAVAILABLE
from umbel.server.base_grid import BaseGrid
from umbel.server.runtime import Traffic
from umbel.server.switchboard import Switchboard, UnavailableError

T = TypeVar("T")

# Long enough for a client that is between two attempts to connect.
_FAREWELL_S = 5.0


class GrpcGrid(BaseGrid):
    """Listens for clients with ids from 0. Use it in a `with` block, whose end ends the run.

    A client that loses its connection gets its messages again if it is back within `rejoin_s`.
    """

    def __init__(
        self,
        clients: int,
        address: str = DEFAULT_ADDRESS,
        *,
        insecure: bool = False,
        rejoin_s: float = 120.0,
    ) -> None:
        super().__init__(clients)
        wanted = parse_address(address, insecure=insecure)
        _check_free(wanted)
        self._asked: dict[str, Metadata] = {}
        self._gathered = False
        self._counting = threading.Lock()
        self._board = Switchboard(clients, rejoin_s, self._count)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server, port = self._call(self._listen(wanted))
        self.address = str(Address(wanted.host, port))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After an interruption, or a start that was refused, the clients wait for the next server.
        if error is None and not self._gathered:
            self._call(self._board.gather(_FAREWELL_S))
        if error is None or (isinstance(error, Exception) and self._gathered):
            failure = "" if error is None else str(error) or type(error).__name__
            self._call(self._board.end(failure, _FAREWELL_S))
        self._call(self._board.hush())
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def spool_in(self, folder: Path) -> None:
        """Keep waiting replies here. The system's temporary folder may well be in memory."""
        self._board.spool_folder = str(folder)

    def get_node_ids(self) -> Iterable[int]:
        self.clients(0)
        return self._call(self._board.connected())

    def clients(self, at_least: int) -> Sequence[int]:
        """All the ids, once all have joined. Who is chosen must not depend on who is connected."""
        cids = super().clients(at_least)
        if not self._gathered:
            self._call(self._board.gather())
            self._gathered = True
        return cids

    def receive(self, message_id: str, deadline: float | None) -> Message | None:
        if message_id not in self._asked:
            return None
        try:
            assembly = self._call(self._board.collect(int(message_id), deadline))
            if assembly is None:
                return None
            reply = assembly.open(self._asked[message_id].dst_node_id, is_reply=True)
        except (UnavailableError, PayloadError) as error:
            reply = wire.error_reply(self._asked[message_id], Error(NODE_UNAVAILABLE, str(error)))
        del self._asked[message_id]
        return reply

    def send(self, message: Message) -> str:
        message_id = super().send(message)
        self._asked[message_id] = message.metadata
        return message_id

    def cancel(self, message_id: str) -> None:
        self._asked.pop(message_id, None)
        self._call(self._board.cancel(int(message_id)))

    def take_traffic(self) -> dict[int, Traffic]:
        with self._counting:
            return super().take_traffic()

    def _post(self, cid: int, parcel: wire.Parcel) -> None:
        self._call(self._board.post(cid, parcel))

    def _count(self, cid: int, up: int, down: int) -> None:
        with self._counting:
            self._traffic[cid].up += up
            self._traffic[cid].down += down

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def _listen(self, address: Address) -> tuple[grpc.aio.Server, int]:
        # By default, gRPC would share the port, and so the clients, with another server.
        options = [*wire.GRPC_OPTIONS, ("grpc.so_reuseport", 0)]
        server = grpc.aio.server(handlers=[self._board.handler()], options=options)
        try:
            port = server.add_insecure_port(str(address))
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; choose another --address") from None
        await server.start()
        return server, port

    async def _stop(self) -> None:
        await self._server.stop(None)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=1)


def _check_free(address: Address) -> None:
    """gRPC does not say why it cannot listen, so ask the system first."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server(address, family=family).close()
    except OSError as error:
        busy = error.errno == errno.EADDRINUSE
        cause = "the port is in use" if busy else str(error.strerror).split(" (")[0]
        raise InputError(f"cannot listen on {address}: {cause}; choose another --address") from None
