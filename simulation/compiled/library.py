"""Building the kernels with this machine's C compiler, once, and loading them."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from umbel.common.errors import one_line
from umbel.common.util.files import cache_folder

_SOURCES = Path(__file__).parent
# No flag lets the compiler reorder a sum, or assume that values are finite.
_FLAGS = "-O3 -mavx2 -mfma -ffp-contract=fast -fno-math-errno -fno-trapping-math -shared -fPIC"


class CannotCompileError(Exception):
    """Says why a cohort must be trained with torch's operations."""


@cache
def kernels() -> ctypes.CDLL:
    if sys.platform != "linux" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        raise CannotCompileError("the kernels need Linux, and a processor with AVX2")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split()]
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    # Several machines may share the folder.
    recipe = repr((command, sources, platform.libc_ver())).encode()
    path = cache_folder() / "kernels" / f"{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            _build(command, path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise CannotCompileError(f"the kernels cannot be built: {error}") from None
    library.train.restype = ctypes.c_bool
    return library


def _build(command: list[str], path: Path) -> None:
    if not shutil.which(command[0]):
        raise CannotCompileError(f"there is no C compiler '{command[0]}' for the kernels")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder) / path.name
        arguments = [str(_SOURCES / "train.c"), "-o", str(built), "-lm"]
        done = subprocess.run(
            [*command, *arguments], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise CannotCompileError(
                f"'{command[0]}' cannot build the kernels: {one_line(done.stderr)}"
            )
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)
