"""Where a message's bytes wait, from their arrival until they are read once."""

import tempfile
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import IO, Protocol
from weakref import WeakKeyDictionary, finalize

from umbel.common.util.deferred import VERY_LARGE, Data, Deferred

_ALWAYS_IN_MEMORY, _MOST_IN_MEMORY = 2**16, VERY_LARGE


class Spool(Protocol):
    def write(self, data: memoryview) -> None: ...

    def read(self, size: int) -> bytes:
        """The next bytes, once all are written."""

    def later(self, size: int) -> Data:
        """The same, or a way to read them at any time, which keeps the spool from closing."""

    def close(self) -> None: ...


class MemorySpool:
    """Holds the frames as they came, and lets each go when it has been read."""

    def __init__(self, joins_late: bool = False) -> None:
        """An array that is joined only when it is asked for is still in the cache for its use."""
        self._pieces, self._joins_late = deque[memoryview](), joins_late

    def write(self, data: memoryview) -> None:
        # A view keeps its whole frame alive, and costs far more than a few bytes do.
        if self._pieces and len(data) + len(self._pieces[-1]) < 2**12:
            data = memoryview(b"".join([self._pieces.pop(), data]))
        self._pieces.append(data)

    def read(self, size: int) -> bytes:
        return b"".join(self._take(size))

    def later(self, size: int) -> Data:
        if size <= _ALWAYS_IN_MEMORY or not self._joins_late:
            return self.read(size)
        return Deferred(size, partial(b"".join, self._take(size)))

    def _take(self, size: int) -> list[memoryview]:
        taken = []
        while size:
            if len(piece := self._pieces.popleft()) > size:
                self._pieces.appendleft(piece[size:])
            taken.append(piece[:size])
            size -= len(taken[-1])
        return taken

    def close(self) -> None:
        self._pieces.clear()


class Spools:
    """Gives memory while little is waiting, and then files, so that memory has a bound."""

    def __init__(self) -> None:
        self.folder: str | None = None
        self._in_memory = WeakKeyDictionary[MemorySpool, int]()

    def new(self, size: int) -> Spool:
        if size > _ALWAYS_IN_MEMORY and size + sum(self._in_memory.values()) > _MOST_IN_MEMORY:
            return FileSpool(self.folder)
        spool = MemorySpool(joins_late=True)
        if size > _ALWAYS_IN_MEMORY:
            self._in_memory[spool] = size
        return spool


class FileSpool:
    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._close = finalize(self, _close, self._file)
        self._size, self._done, self._is_lent, self._seeking = 0, 0, False, threading.Lock()

    def write(self, data: memoryview) -> None:
        self._size += self._file.write(data)
        self._file.flush()

    def read(self, size: int) -> bytes:
        self._done += size
        return self._read_at(self._done - size, size)

    def later(self, size: int) -> Data:
        """A very large message is never in memory whole."""
        if self._size <= _MOST_IN_MEMORY:
            return self.read(size)
        self._done, self._is_lent = self._done + size, True
        return Deferred(size, partial(self._read_at, self._done - size, size))

    def close(self) -> None:
        if not self._is_lent:
            self._close()

    def _read_at(self, start: int, size: int) -> bytes:
        with self._seeking:
            self._file.seek(start)
            return self._file.read(size)


def _close(file: IO[bytes]) -> None:
    # Closing tries once more to write what a full disk refused, which nobody needs now.
    with suppress(OSError):
        file.close()
