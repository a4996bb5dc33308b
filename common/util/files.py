"""Versioned files that are replaced whole or not at all, and the folders that they go in."""

import csv
import errno
import functools
import gzip
import io
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from umbel.common.errors import InputError, RunError

FORMAT_VERSION = 1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


# A file's content, whole or in pieces.
Content = bytes | Sequence[bytes | memoryview]


def write_atomically(path: Path, data: Content, *, private: bool = False) -> None:
    write_together({path: data}, private=[path] * private)


def write_together(files: Mapping[Path, Content], private: Collection[Path] = ()) -> None:
    """Replaces none of the files until there has been room for all, and then each in turn."""
    partials = {path: path.with_name(f".{path.name}.partial") for path in files}
    try:
        for path, partial in partials.items():
            partial.unlink(missing_ok=True)
            opener = functools.partial(os.open, mode=0o600 if path in private else 0o666)
            with open(partial, "xb", opener=opener) as file:
                file.writelines([data] if isinstance(data := files[path], bytes) else data)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
            _sync_folder(path.parent)
    except OSError as error:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, facts: Mapping[str, object]) -> None:
    write_atomically(path, json_bytes(facts))


def json_bytes(facts: Mapping[str, object]) -> bytes:
    text = json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2)
    return f"{text}\n".encode()


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """If the block fails, what it added to the folder goes, as it would block another try."""
    with on_os_error(f"cannot write in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        before = set(folder.iterdir())
        try:
            yield
        except BaseException:
            for path in set(folder.iterdir()) - before:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
            raise


@contextmanager
def on_os_error(problem: str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Raises the problem as an error for the user, with the system's reason after it."""
    try:
        yield
    except OSError as error:
        # A full disk is no fault of the input.
        kind = RunError if error.errno in _NO_ROOM else kind
        raise kind(f"{problem}: {error.strerror or error}") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """For code that takes the file to be as Umbel wrote it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, csv.Error) as e:
        problem = f"it lacks {e}" if isinstance(e, KeyError) else e
        raise InputError(f"{path} is damaged: {problem}") from None


def open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """Unpacks gzip. That goes by content, since browsers unpack downloads and keep the name."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if is_gzipped else path.open("rb")


def read_csv_log(path: Path) -> Iterator[dict[str, str]]:
    """Each whole line's cells. A run may be writing the last line, or have died in it."""
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = csv.reader(line for line in file if line.endswith("\n"))
            columns = next(lines, [])
            for cells in filter(None, lines):
                yield dict(zip(columns, cells, strict=False))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with reading(path):
        if not path.exists():
            return {}
        record: dict[str, Any] = json.loads(path.read_bytes())
        check_format_version(path, record["format_version"])
        return record


def check_format_version(origin: Path | str, version: int, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise InputError(
            f"{origin} has format {version}; this Umbel reads up to {newest}, so upgrade it"
        )


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open a folder for this."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "umbel"


def check_writable(folder: Path, option: str) -> None:
    with on_os_error(f"{option} {folder} is not a writable folder"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def make_folder(folder: Path) -> None:
    """For a run that is under way."""
    with on_os_error(f"cannot make {folder}", RunError):
        folder.mkdir(parents=True, exist_ok=True)
