"""What a process of the PoolGrid does."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import torch

from umbel.common.errors import InputError, RunError
from umbel.simulation.client_setup import Setup
from umbel.simulation.host import Errand

if TYPE_CHECKING:
    Pipe = Connection[Any, Any]
else:
    Pipe = Connection


def serve(setup: Setup, devices: list[torch.device], pipe: Pipe) -> None:
    """Answer groups in turn. Other threads read and write, so that no transfer holds work up."""
    gc.freeze()  # Collecting what was inherited would copy every page that it is on.
    sys.setswitchinterval(1e-3)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # OpenMP's threads belong to the thread that started them, and do not survive a fork.
    working = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
    writing = ThreadPoolExecutor(1)
    host = working.submit(setup.host, devices)

    def write(group: int, answers: Future[list[Errand]]) -> None:
        if (error := answers.exception()) and not isinstance(error, InputError | RunError):
            error = RunError(f"a worker process failed: {error!r}")
        pipe.send((group, error or answers.result()))

    def take(errands: list[Errand]) -> None:
        answers = working.submit(lambda: host.result().answer(errands))
        writing.submit(write, errands[0].parcel.id, answers)

    with suppress(EOFError, OSError):
        while True:
            take(pipe.recv())


def exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
