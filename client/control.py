"""What passes between a running job and its connection."""

import threading


class CancelledError(Exception):
    """The server no longer wants this job."""


class Control(threading.Event):
    """Set while the job in hand is cancelled."""

    def __init__(self) -> None:
        super().__init__()
        # Counts steps, which shows the server that a slow client is not a stuck one.
        self.steps = 0

    def step_done(self) -> None:
        self.steps += 1
        if self.is_set():
            raise CancelledError
