"""Running `umbel simulate` as a user does, and reading what it leaves."""

import csv
import re
import shutil
import sysconfig
from pathlib import Path

import tomlkit

from harness.processes import BenchmarkError, Child
from harness.workloads import Workload

OPTIONS = {
    "umbel": [],
    "umbel-stacked": ["--set", "simulation.compiled=false"],
    "umbel-ordinary": ["--workers", "2"],
}


def start(runner: str, workload: Workload, rounds: int, out: Path) -> Child:
    command = shutil.which("umbel", path=sysconfig.get_path("scripts")) or shutil.which("umbel")
    if command is None:
        raise BenchmarkError("the umbel command is not installed: pip install -e '.[benchmarks]'")
    file = out.with_suffix(".toml")
    file.write_text(tomlkit.dumps(workload.experiment(rounds)))
    arguments = [str(file), "--out", str(out), "--device", "cpu", *OPTIONS[runner]]
    return Child([command, "simulate", *arguments])


def round_ends(out: Path, workload: Workload) -> list[float]:
    with (out / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    if any(int(row["clients_used"]) != workload.cohort for row in rows):
        raise BenchmarkError("Umbel left clients out of a round")
    return [float(row["elapsed_s"]) for row in rows]


def announced(child: Child) -> list[float]:
    """When each round's line was printed, which is after its checkpoint."""
    times = [when for when, line in child.lines if re.match(r"round \d+/\d+", line)]
    if not times:
        raise BenchmarkError("Umbel printed no line like `round 1/8`")
    return times
