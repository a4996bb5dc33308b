"""Where the files of a built-in data set are, and fetching them when they are nowhere."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from umbel.common.errors import InputError
from umbel.common.util.files import cache_folder

log = logging.getLogger(__name__)

SYSTEM_FOLDER = Path("/usr/share/datasets")


@dataclass(frozen=True)
class RemoteFile:
    torchvision_name: str
    # Where torchvision leaves the files, below the root that it is given.
    subfolder: str
    # The files, in words, for a user who has to fetch them.
    files: str
    # Each split that has to be asked for by name.
    splits: tuple[str, ...] = ()


def find_folder(name: str) -> Path | None:
    """Where a data set was put by the user or by a system package, if anywhere."""
    roots = [Path(own).expanduser()] if (own := os.environ.get("UMBEL_DATA")) else []
    return next((root / name for root in [*roots, SYSTEM_FOLDER] if (root / name).is_dir()), None)


def find_or_download(name: str, download: RemoteFile) -> Path:
    if folder := find_folder(name):
        return folder
    root = cache_folder()
    folder = root / download.subfolder
    done = root / Path(download.subfolder).parts[0] / "complete"
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Several clients on one machine may start at once.
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                log.info("Downloading %s into %s", name, root)
                import torchvision

                fetch = getattr(torchvision.datasets, download.torchvision_name)
                # Only SVHN makes no folder of its own.
                target = folder if download.torchvision_name == "SVHN" else root
                for options in [{"split": split} for split in download.splits] or [{}]:
                    fetch(target, download=True, **options)
                done.touch()
    except Exception as error:  # CelebA comes through gdown, which has errors of its own.
        raise InputError(
            f"data.source: {name} is not on this machine, and downloading it failed; "
            f"put {download.files} in $UMBEL_DATA/{name}/"
        ) from error
    return folder
