"""The built-in data sets. Parts are read when first used: a server reads no training images."""

import gzip
import importlib.util
import logging
import math
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from umbel.common.errors import InputError
from umbel.common.examples import Examples

log = logging.getLogger(__name__)

SYSTEM_FOLDER = Path("/usr/share/datasets")
# Torchvision's name for each set in the IDX format, and its training pixels' mean and deviation.
_IDX_SETS = {
    "mnist": ("MNIST", ([33.318], [78.567])),
    "fashion-mnist": ("FashionMNIST", ([72.94], [90.021])),
}


@dataclass(frozen=True)
class DataSet:
    input_shape: tuple[int, ...]
    num_classes: int
    train: Callable[[], Examples]
    train_labels: Callable[[], Tensor]
    test: Callable[[], Examples]


def in_memory(train: Examples, test: Examples) -> DataSet:
    shape = train.input_shape
    if (test_shape := test.input_shape) != shape:
        raise InputError(f"training inputs have shape {shape}, but test inputs have {test_shape}")
    classes = int(torch.cat([train.labels, test.labels]).max()) + 1
    return DataSet(shape, classes, lambda: train, lambda: train.labels, lambda: test)


def load_data_set(name: str) -> DataSet:
    if name == "digits":
        return _digits()
    folder = find_folder(name) or _download(name)

    @cache
    def labels(part: str) -> Tensor:
        return _read_idx(folder, f"{part}-labels-idx1-ubyte", ()).long()

    @cache
    def examples(part: str) -> Examples:
        images = _read_idx(folder, f"{part}-images-idx3-ubyte", (28, 28))
        if len(images) != len(labels(part)):
            raise InputError(f"{folder}: {len(images)} images, but {len(labels(part))} labels")
        return Examples(images.unsqueeze(1), labels(part), _IDX_SETS[name][1])

    train, test = partial(examples, "train"), partial(examples, "t10k")
    return DataSet((1, 28, 28), 10, train, partial(labels, "train"), test)


def find_folder(name: str) -> Path | None:
    """Where a data set was put by the user or by a system package, if anywhere."""
    roots = [Path(own).expanduser()] if (own := os.environ.get("UMBEL_DATA")) else []
    return next((root / name for root in [*roots, SYSTEM_FOLDER] if (root / name).is_dir()), None)


def _download(name: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "umbel"
    source = _IDX_SETS[name][0]
    done = root / source / "complete"
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Several clients on one machine may start at once.
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                log.info("Downloading %s into %s", name, root)
                import torchvision

                getattr(torchvision.datasets, source)(root, download=True)
                done.touch()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"data.source: {name} is not on this machine, and downloading it failed; "
            f"put its four IDX files in $UMBEL_DATA/{name}/"
        ) from error
    return root / source / "raw"


def _read_idx(folder: Path, stem: str, item_shape: tuple[int, ...]) -> Tensor:
    path = next((path for end in ("", ".gz") if (path := folder / f"{stem}{end}").is_file()), None)
    if path is None:
        raise InputError(f"{folder} lacks {stem}.gz")
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        header = struct.Struct(f">4s{1 + len(item_shape)}I")
        _, count, *shape = header.unpack_from(raw)
        if tuple(shape) != item_shape or len(raw) != header.size + count * math.prod(shape):
            raise ValueError("its size does not match its header")
    except (OSError, EOFError, zlib.error, struct.error, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}); fetch it again") from None
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=header.size)).view(count, *shape)


def _digits() -> DataSet:
    # Read in place: importing scikit-learn would add two seconds to every process of the demo.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise InputError("data.source: digits comes with scikit-learn, which is not installed")
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.uint8))
    everything = Examples(
        table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].long(), ([4.884], [6.017])
    )
    rows = torch.arange(len(everything))
    return in_memory(everything.subset(rows[rows % 5 != 0]), everything.subset(rows[rows % 5 == 0]))
