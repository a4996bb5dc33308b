"""What the driver needs beyond a Grid: a clock, client ids, waiting, cancelling and byte counts."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flwr.app import Error, Message
from flwr.serverapp import Grid

from umbel.common import wire
from umbel.common.flower_internals import NODE_UNAVAILABLE

log = logging.getLogger(__name__)


@dataclass
class Traffic:
    up: int = 0
    down: int = 0


@runtime_checkable
class Runtime(Protocol):
    def now(self) -> float:
        """Seconds on the run's clock."""

    def clients(self, at_least: int) -> Sequence[int]:
        """Wait for the clients, and give their ids in order."""

    def node_of(self, cid: int) -> int: ...

    def client_of(self, node_id: int) -> int: ...

    def send(self, message: Message) -> str: ...

    def receive(self, message_id: str, deadline: float | None) -> Message | None:
        """Wait for one reply. None if the deadline passes first."""

    def cancel(self, message_id: str) -> None:
        """Give up on a reply, and stop the client's work on it if the runtime can."""

    def take_traffic(self) -> dict[int, Traffic]:
        """The bytes of each client since the last call."""


def runtime_of(grid: Grid) -> Runtime:
    return grid if isinstance(grid, Runtime) else FlowerRuntime(grid)


class FlowerRuntime:
    """The plain default, for Flower's own Grids. Clients are numbered as they are first seen."""

    _POLL_S = 0.02

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._nodes: dict[int, int] = {}
        self._cids: dict[int, int] = {}
        self._traffic: defaultdict[int, Traffic] = defaultdict(Traffic)

    def now(self) -> float:
        return time.monotonic()

    def clients(self, at_least: int) -> Sequence[int]:
        reported = None
        while len(nodes := sorted(self._grid.get_node_ids())) < at_least:
            if reported != (reported := len(nodes)):
                log.info("Waiting for clients: %d of %d are connected", len(nodes), at_least)
            time.sleep(0.2)
        self._number([node for node in nodes if node not in self._cids])
        return sorted(self._cids[node] for node in nodes)

    def _number(self, new_nodes: list[int]) -> None:
        for cid, node in enumerate(new_nodes, start=len(self._cids)):
            self._cids[node], self._nodes[cid] = cid, node

    def node_of(self, cid: int) -> int:
        return self._nodes[cid]

    def client_of(self, node_id: int) -> int:
        return self._cids[node_id]

    def send(self, message: Message) -> str:
        self._traffic[self.client_of(message.metadata.dst_node_id)].down += _size(message)
        return next(iter(self._grid.push_messages([message])))

    def receive(self, message_id: str, deadline: float | None) -> Message | None:
        while (reply := next(iter(self._grid.pull_messages([message_id])), None)) is None:
            if deadline is not None and self.now() > deadline:
                return None
            time.sleep(self._POLL_S)
        if reply.metadata.src_node_id in self._cids:
            self._traffic[self.client_of(reply.metadata.src_node_id)].up += _size(reply)
        return reply

    def cancel(self, message_id: str) -> None:
        """Flower cannot recall a message. Its reply is never pulled, and expires."""

    def take_traffic(self) -> dict[int, Traffic]:
        traffic, self._traffic = self._traffic, defaultdict(Traffic)
        return traffic


def _size(message: Message) -> int:
    return wire.wire_size(wire.pack(message, 1).start)


class Exchange:
    """Sends messages at once, then gives their replies one at a time, in the same order.

    Only the reply in hand is in memory, however many clients there are.
    """

    def __init__(self, runtime: Runtime, messages: Iterable[Message], timeout: float | None):
        self._runtime, self.timeout = runtime, timeout
        self._deadline = None if timeout is None else runtime.now() + timeout
        self._sent = [(runtime.send(message), message) for message in messages]

    def __iter__(self) -> Iterator[Message]:
        for message_id, message in self._sent:
            yield self._reply(message_id, message)

    def _reply(self, message_id: str, message: Message) -> Message:
        reply = self._runtime.receive(message_id, self._deadline)
        if reply is None:
            self._runtime.cancel(message_id)
            late = Error(NODE_UNAVAILABLE, f"no reply within {self.timeout:g} s")
            return Message(late, reply_to=message)
        # A failure that Flower itself reports does not come from the client's node.
        return Message(reply.error, reply_to=message) if reply.has_error() else reply
