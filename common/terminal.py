"""Printing that cannot end a run."""

import os
from typing import TextIO


def write_line(stream: TextIO, text: str) -> None:
    """A run outlives whoever was reading its output, such as a closed pipe or a lost terminal."""
    try:
        stream.write(f"{text}\n")
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
