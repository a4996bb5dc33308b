"""Checking or making a folder before work depends on it."""

import tempfile
from pathlib import Path

from umbel.common.errors import InputError, RunError


def check_writable(folder: Path, option: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{option} {folder} is not a writable folder: {error.strerror}") from None


def make_folder(folder: Path) -> None:
    """For a run that is under way."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"cannot make {folder}: {error.strerror}") from None
