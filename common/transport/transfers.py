"""Carrying messages over a link that may be slow, or may break. Both ends use this, without I/O."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from umbel.common.errors import PayloadError
from umbel.common.transport import wire
from umbel.common.transport import wire_pb2 as pb
from umbel.common.transport.spool import Spool

# A ping waits behind all that is under way, and buffers on the path take megabytes. So no more is
# left unconfirmed than the link has lately carried in this time, or else than the least window.
_BACKLOG_S = 5.0
LEAST_WINDOW = 2**15
_FRAMES_IN_WINDOW = 4
# A smaller window is one frame. Many small ones would make a busy server look like a slow link.
_LEAST_SPLIT = 2**18


@dataclass
class _Count:
    """The bytes of data in one direction. Both ends work out from it what is to be confirmed."""

    total: int = 0
    due: int = 0

    def add(self, size: int) -> None:
        self.total += size
        # Only a large window has frames of full size. Confirming each would cost a tenth.
        window = _FRAMES_IN_WINDOW * size if size == wire.CHUNK_SIZE else 0
        if size and self.total - self.due >= max(window, LEAST_WINDOW // _FRAMES_IN_WINDOW):
            self.due = self.total


class Sender:
    """One connection's outgoing frames, in order, and no faster than the other end takes them."""

    def __init__(self, peer: pb.Hello) -> None:
        self._is_paced = peer.confirms
        self._partial: pb.Partial | None = peer.partial
        # Control frames, and the ids of messages.
        self._queue: deque[pb.Frame | int] = deque()
        self._messages: dict[int, wire.RawMessage] = {}
        self._frames: Iterator[wire.Frame] | None = None
        # On this connection: each way, and how many of those bytes are confirmed.
        self._sent, self._received = _Count(), _Count()
        self._confirmed = self._reported = 0
        self._lately, self._confirmed_at = 0.0, time.monotonic()

    def put(self, item: pb.Frame | wire.RawMessage) -> None:
        if isinstance(item, wire.RawMessage):
            self._messages[item.id] = item
        self._queue.append(item if isinstance(item, pb.Frame) else item.id)

    def drop(self, message_id: int) -> None:
        """Send no more of this message."""
        self._messages.pop(message_id, None)

    def note(self, frame: pb.Frame, size: int) -> None:
        """Every frame from the other end passes here, with the size of its data."""
        self._received.add(size)
        if frame.HasField("received"):
            if not self._confirmed < frame.received <= self._sent.total:
                raise PayloadError("it confirmed bytes that were not under way")
            self._lately = self._carried_lately() + frame.received - self._confirmed
            self._confirmed, self._confirmed_at = frame.received, time.monotonic()

    def take(self) -> wire.Frame | None:
        """The next frame. None until something is put or noted."""
        # Before all else, or two ends with full windows would wait for each other.
        if self._is_paced and self._reported < self._received.due:
            self._reported = self._received.total
            return pb.Frame(received=self._reported)
        while self._queue:
            if isinstance(item := self._queue[0], pb.Frame):
                self._queue.popleft()
                return item
            if item in self._messages:
                if self._is_paced and self._must_wait():
                    return None
                self._frames = self._frames or self._begin(self._messages[item])
                if (frame := next(self._frames, None)) is not None:
                    self._sent.add(frame.size if isinstance(frame, wire.Chunk) else len(frame.data))
                    return frame
            self.drop(item)
            self._queue.popleft()
            self._frames = None
        return None

    def _must_wait(self) -> bool:
        is_full = self._sent.total - self._confirmed >= self._window()
        return is_full and self._confirmed < self._sent.due

    def _begin(self, raw: wire.RawMessage) -> Iterator[wire.Frame]:
        # The other end gives up what it has of one message when another starts.
        partial, self._partial = self._partial, None
        offset = partial.size if partial and partial.id == raw.id else 0
        return raw.frames(offset if offset < raw.start.size else 0, self._frame_size)

    def _frame_size(self) -> int:
        window = self._window()
        share = max(window // _FRAMES_IN_WINDOW, min(window, _LEAST_SPLIT))
        return min(share, wire.CHUNK_SIZE) if self._is_paced else wire.CHUNK_SIZE

    def _window(self) -> int:
        return max(int(self._carried_lately()), LEAST_WINDOW)

    def _carried_lately(self) -> float:
        return self._lately * math.exp((self._confirmed_at - time.monotonic()) / _BACKLOG_S)


class Receiver:
    """Puts frames together. It outlasts a connection, so that a message goes on where it broke."""

    def __init__(self) -> None:
        self._arriving: wire.IncomingMessage | None = None

    @property
    def partial(self) -> pb.Partial | None:
        if (arriving := self._arriving) is None:
            return None
        return pb.Partial(id=arriving.start.id, size=arriving.received)

    def begin(self, start: pb.Start, new_spool: Callable[[], Spool]) -> None:
        if not start.offset:
            self.drop()
            self._arriving = wire.IncomingMessage(start, new_spool())
        elif self._arriving is None or not self._arriving.goes_on_with(start):
            raise PayloadError("a message goes on from where it did not stop")

    def add(self, data: memoryview) -> wire.IncomingMessage | None:
        """The message, once it is whole. Data of one that was dropped is passed over."""
        if self._arriving is None or not self._arriving.add(data):
            return None
        whole, self._arriving = self._arriving, None
        return whole

    def drop(self, message_id: int | None = None) -> None:
        """Give up the message that is arriving, if it is this one. None stands for any."""
        if self._arriving is not None and message_id in (None, self._arriving.start.id):
            self._arriving.spool.close()
            self._arriving = None
