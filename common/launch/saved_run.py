"""What a run folder says of its experiment, also after the project around it was moved."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from umbel.common.config.paths import change_paths
from umbel.common.config.pretrained import Manifest
from umbel.common.config.schema import Experiment
from umbel.common.config.sections import parse
from umbel.common.errors import InputError
from umbel.common.launch.experiment_file import TomlTable, experiment_of, read_toml
from umbel.common.util.files import read_json

EXPERIMENT_FILE, BASE_FILE = "experiment.toml", "base.json"
AUDIT_FILE = "audit.jsonl"
# A second copy, against which a resumed run is checked, as the first invites editing.
STARTED_WITH = Path("checkpoint", EXPERIMENT_FILE)


def saved_experiment(
    folder: Path, changes: TomlTable, name: str | Path = EXPERIMENT_FILE
) -> Experiment:
    table = read_toml(file := folder / name)
    change_paths(table, lambda key, text: str(_relocated(folder / text, folder)))
    if isinstance(simulation := table.get("simulation"), dict):
        # A run from before the kernels goes on without them, to the same bits.
        simulation.setdefault("compiled", False)
    origin = f"{file} with --set" if changes else str(file)
    return with_base_of(folder, experiment_of(table, changes, origin))


def with_base_of(folder: Path, experiment: Experiment) -> Experiment:
    """Wherever its base is now, it must be the one that the run began with."""
    if experiment.base is None or (manifest := saved_manifest(folder)) is None:
        return experiment
    return experiment.with_base(replace(experiment.base, manifest=manifest))


def saved_manifest(folder: Path) -> Manifest | None:
    if not (record := read_json(path := folder / BASE_FILE)):
        return None
    return parse(Manifest, {key: record.get(key) for key in Manifest.model_fields}, str(path))


def passed_to(folder: Path) -> list[str]:
    """The parts of a run that `simulate` was given as objects."""
    return list(_facts(folder).get("passed", ()))


def training_path(folder: Path) -> str:
    """How the simulator last trained the run's clients. Empty if it has not."""
    return str(_facts(folder).get("path", ""))


def code_folder_of(file: Path) -> Path:
    """Beside the file. A run folder's copy of the file remembers where the original was."""
    recorded = _facts(file.parent).get("code_folder")
    original = _relocated(Path(recorded), file.parent) if recorded else file.parent
    return original if original.is_dir() else file.parent


def _relocated(path: Path, folder: Path) -> Path:
    """A path that is gone is looked for where it lay as seen from the run folder."""
    if os.path.exists(path) or not (was := _facts(folder).get("folder")):  # noqa: PTH110
        return path
    moved = os.path.normpath(folder.resolve() / os.path.relpath(path, was))
    return Path(moved) if os.path.exists(moved) else path  # noqa: PTH110  Never raises.


def _facts(folder: Path) -> dict[str, Any]:
    # The run itself reports a damaged file, and a run.json beside an experiment may be anybody's.
    with suppress(InputError):
        return read_json(folder / "run.json")
    return {}
