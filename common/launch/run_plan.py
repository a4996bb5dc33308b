"""Settling which experiment runs, and in which folder. Needs no torch, so mistakes show at once."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from umbel.common.config.data import SITES
from umbel.common.config.paths import change_paths
from umbel.common.config.schema import Experiment
from umbel.common.errors import InputError
from umbel.common.launch.experiment_file import (
    TomlTable,
    check_storable,
    differences,
    load_experiment,
    settings_of,
)
from umbel.common.launch.live_run import LiveRun
from umbel.common.launch.saved_run import (
    EXPERIMENT_FILE,
    STARTED_WITH,
    code_folder_of,
    passed_to,
    saved_experiment,
    with_base_of,
)
from umbel.common.util.files import on_os_error

log = logging.getLogger(__name__)

ACCEPT_OPTION = "--accept-changed-data"
# Changing these alters no round that has been trained.
_MAY_CHANGE: tuple[str, ...] = ("rounds", "stop.", "checkpoint.every", "deployment.", "logging.")
# So that a run of the first release can go on with the default that it had.
_MAY_CHANGE += ("semi_supervised.zeroed",)
# So that a run can go on where there is no compiler. Only last bits change.
_MAY_CHANGE += ("simulation.compiled",)


@dataclass(frozen=True)
class RunPlan:
    experiment: Experiment
    # Where the user's own model code is looked for.
    code_folder: Path
    # None for a run that leaves no files.
    out: Path | None
    resume: bool
    # Which of "model", "loss" and "data" were passed as objects, and so are not in the experiment.
    passed: tuple[str, ...] = ()
    accepts_changed_data: bool = False
    # Within `going_live`, for a run with a folder.
    live: LiveRun | None = None


@contextmanager
def going_live(plan: RunPlan) -> Iterator[RunPlan]:
    """For this block, the run can be seen and stopped. An outer block may have begun that."""
    if plan.out is None or plan.live:
        yield plan
        return
    with LiveRun(plan.out) as live:
        live.note(rounds=plan.experiment.rounds, clients=plan.experiment.partition.clients)
        yield replace(plan, live=live)


def plan_run(
    source: Path | Mapping[str, Any] | None,
    changes: TomlTable,
    out: Path | None,
    resume: bool,
    passed: tuple[str, ...] = (),
    accept_changed_data: bool = False,
) -> RunPlan:
    if resume and out is None:
        raise InputError("resuming needs the run's folder; give out")
    if accept_changed_data and not resume:
        raise InputError(
            f"{ACCEPT_OPTION} is for a run that resumes; add --resume, or leave it out"
        )
    saved = out / EXPERIMENT_FILE if out is not None else None
    resuming = resume and saved is not None and os.path.isfile(saved)  # noqa: PTH113  Never raises.
    names_an_experiment = source is not None or not all(
        key.startswith(_MAY_CHANGE) for key in changes
    )
    if resume and not resuming and not names_an_experiment:
        raise InputError(f"{out} holds no run to resume; check --out, or name the experiment file")
    source = saved if resuming and source is None else source
    if out and resuming and isinstance(source, Path) and source == saved:
        experiment = saved_experiment(out, changes)
    else:
        experiment = load_experiment(source, changes)
    if out is not None:
        check_storable(experiment.table())
    if experiment.logging and out is not None:
        experiment.logging.check_installed()
    if out and resuming:
        name = STARTED_WITH if (out / STARTED_WITH).exists() else EXPERIMENT_FILE
        before = saved_experiment(out, {}, name)
        # What the experiment leaves to this machine must stay as it was, as it decides the bits.
        chosen = experiment.simulation.model_dump(exclude_unset=True)
        simulation = before.simulation.model_copy(update=chosen)
        experiment = with_base_of(out, experiment.model_copy(update={"simulation": simulation}))
        _check_unchanged(before, experiment, out, is_saved=source == saved)
        if lacking := [name for name in passed_to(out) if name not in passed]:
            raise InputError(f"{out} got its {lacking[0]} from simulate(); pass that again there")
    elif out is not None:
        check_unused(out)
        if resume:
            log.warning("%s holds no run yet, so this one starts from the beginning", out)
    code_folder = code_folder_of(source) if isinstance(source, Path) else Path()
    return RunPlan(experiment, code_folder, out, resuming, passed, accept_changed_data)


def workers_change(workers: int | None) -> TomlTable:
    """Asking for workers asks for the ordinary loop, which the run folder must record."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers should be at least 1, not {workers}")
    return {} if workers is None else {"simulation.batched": False}


def default_folder(file: Path | None, resume: bool, suffix: str = "") -> Path:
    """`runs/NAME-1`, `runs/NAME-2` and so on: the next one, or the latest when resuming."""
    root, name = Path("runs"), (file.stem if file else "demo") + suffix
    pattern = re.compile(re.escape(name) + "-([0-9]+)")
    taken = [int(match[1]) for path in root.glob("*") if (match := pattern.fullmatch(path.name))]
    latest = max(taken, default=0)
    return root / f"{name}-{latest if resume and latest else latest + 1}"


def check_unused(out: Path) -> None:
    with on_os_error(f"cannot use {out} as a run folder"):
        holds_run = (out / EXPERIMENT_FILE).exists()
        taken = out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))
    if holds_run:
        raise InputError(f"{out} already holds a run; pass --resume to go on, or another --out")
    if taken:
        raise InputError(f"{out} already exists and is not an empty folder; choose another --out")


def _check_unchanged(before: Experiment, wanted: Experiment, out: Path, is_saved: bool) -> None:
    """Files may have moved: their fingerprints show whether they are the same."""
    tables = before.table(), wanted.table()
    if wanted.partition.clients > before.partition.clients and before.data.source == SITES:
        _check_takes_more_sites(before, wanted)
        for table in tables:
            del table["partition"]["clients"]
            table["data"]["sites"] = "sites" in table["data"]
    for table in tables:
        change_paths(table, lambda key, text: "")
    old, new = map(settings_of, tables)
    changed = [
        f"{key} was {_shown(was)} and is now {_shown(now)}"
        for key, (was, now) in differences(before, wanted).items()
        if not key.startswith(_MAY_CHANGE) and old.get(key) != new.get(key)
    ]
    if changed:
        remedy = "Leave out the file"
        if is_saved:
            remedy = f"Leave out that --set, or undo the edit of {out / EXPERIMENT_FILE},"
        raise InputError(
            f"{out} was started with another experiment: {'; '.join(changed)}. "
            f"{remedy} to resume it as it was, or choose another --out"
        )


def _check_takes_more_sites(before: Experiment, wanted: Experiment) -> None:
    problem = "partition.clients: no site can be added to this run"
    if before.privacy_of("client"):
        raise InputError(f"{problem}, as its epsilon depends on their number; start a new one")
    if before.everyone_trains and not wanted.everyone_trains:
        raise InputError(
            f"{problem}, as [strategy] fixes how many train at once, which was all of them; "
            "start a new one from it, with model.initial_weights and data.encoding"
        )


def _shown(value: object) -> str:
    return "not set" if value is None else repr(value)
