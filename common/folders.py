"""Checking a folder before work depends on it."""

import tempfile
from pathlib import Path

from umbel.common.errors import InputError


def check_writable(folder: Path, option: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{option} {folder} is not a writable folder: {error.strerror}") from None
