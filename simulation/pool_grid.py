"""The local Grid, with its clients' work spread over processes."""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from typing import Self

import torch
import torch.multiprocessing  # Makes tensors cross to spawned processes as shared memory.

from umbel.common import wire
from umbel.common.errors import RunError
from umbel.simulation.client_setup import Setup
from umbel.simulation.host import Errand, Host
from umbel.simulation.local_grid import LazyGrid


def can_fork(device: torch.device) -> bool:
    """Forking starts at once, and shares the data and any model. GPUs and macOS forbid it."""
    return sys.platform == "linux" and device.type == "cpu"


class PoolGrid(LazyGrid):
    """A group's result depends on nothing in its process, so any number gives the same bits."""

    def __init__(
        self, setup: Setup, places: list[list[torch.device]], fork: bool, group_size: int = 1
    ) -> None:
        """`places` holds the devices of each process."""
        super().__init__(setup.experiment.partition.clients, group_size)
        # Enough to keep every process busy, and few enough that finished updates do not pile up.
        self._most_running = 2 * len(places)
        self._running: dict[int, Future[list[Errand]]] = {}
        if fork and setup.program is None:
            importlib.import_module("torch._dynamo")  # Or each process would, at its first step.
        context = multiprocessing.get_context("fork" if fork else "spawn")
        queue: SimpleQueue[list[torch.device]] = context.SimpleQueue()
        for devices in places:
            queue.put(devices)
        self._pool = ProcessPoolExecutor(len(places), context, _start, (setup, queue))
        # Forked processes start with the first task, which must precede any progress thread.
        with _reporting_death():
            self._pool.submit(int).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._pool._processes.values():
            process.kill()
        self._pool.shutdown(cancel_futures=True)

    def cancel(self, message_id: str) -> None:
        super().cancel(message_id)
        self._running.pop(int(message_id), None)

    def _post(self, cid: int, parcel: wire.Parcel) -> None:
        super()._post(cid, parcel)
        # The processes start on the first groups while the server still writes the other jobs.
        if len(self._waiting) == self._group_size and self._has_room():
            with _reporting_death():
                self._submit(next(iter(self._waiting)))

    def _has_room(self) -> bool:
        return len(set(self._running.values())) < self._most_running

    def _work_on(self, message_id: int) -> list[Errand]:
        with _reporting_death():
            if message_id in self._waiting:
                self._submit(message_id)
            while self._waiting and self._has_room():
                self._submit(next(iter(self._waiting)))
            if message_id not in self._running:
                return []
            answers = self._running[message_id].result()
        return [answer for answer in answers if self._running.pop(answer.parcel.id, None)]

    def _submit(self, first: int) -> None:
        errands = self._take_group(first)
        future = self._pool.submit(_answer, errands)
        self._running |= {errand.parcel.id: future for errand in errands}


@contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise RunError("a worker process died, perhaps out of memory; try fewer workers") from None


# In a worker process.
_host: Host
_thread: ThreadPoolExecutor


def _start(setup: Setup, places: "SimpleQueue[list[torch.device]]") -> None:
    global _host, _thread
    gc.freeze()  # Collecting what was inherited would copy every page that it is on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # OpenMP's threads belong to the thread that started them, and do not survive a fork.
    _thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
    _host = _thread.submit(setup.host, places.get()).result()


def _answer(errands: list[Errand]) -> list[Errand]:
    return _thread.submit(_host.answer, errands).result()


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
