"""Whether Umbel's rounds cost more when more clients stand idle."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness import umbel_command
from harness.processes import MemoryWatch, wait
from harness.table import gigabytes, markdown, verdict
from harness.timing import warm_median
from harness.workloads import Workload

ROUNDS = 200
POPULATIONS = (10_000, 60_000)
_EXAMPLES, _BASELINE, _COHORT = 60_000, 1000, 100
_MOST_SLOWDOWN, _MOST_BYTES, _MOST_GROWTH = 1.2, 1.5e9, 0.05


@dataclass(frozen=True)
class Measurement:
    round_s: float
    peak: int
    early: float
    late: float


def measure(clients: int, rounds: int, folder: Path) -> tuple[Measurement, Measurement]:
    """With this many clients, and with the baseline's number of clients of the same size."""
    each = _EXAMPLES // clients
    return _run(clients, each, rounds, folder), _run(_BASELINE, each, rounds, folder)


def table(measured: Mapping[int, tuple[Measurement, Measurement]], rounds: int) -> str:
    rows = []
    for clients, (many, few) in measured.items():
        ratio, growth = many.round_s / few.round_s, many.late / many.early - 1
        rows.append(
            [
                f"{clients:,}",
                f"{_EXAMPLES // clients}",
                f"{many.round_s:.3f}",
                f"{few.round_s:.3f}",
                verdict(f"{ratio:.2f}", ratio <= _MOST_SLOWDOWN),
                verdict(gigabytes(many.peak), many.peak < _MOST_BYTES),
                verdict(f"{(many.late - many.early) / 1e6:+.0f} MB", growth <= _MOST_GROWTH),
            ]
        )
    header = ["Clients", "Examples each", "Seconds a round", f"With {_BASELINE:,} clients"]
    header += [f"Ratio (at most {_MOST_SLOWDOWN})", f"Peak (under {_MOST_BYTES / 1e9} GB)"]
    return markdown(
        f"Scale: {_COHORT} clients a round, {rounds} rounds",
        [*header, f"Growth (at most {_MOST_GROWTH:.0%})"],
        rows,
        "Memory is the server's resident size plus its workers' private pages. Growth is from the "
        "median in the second tenth of the rounds to that in the last tenth.",
    )


def _run(clients: int, each: int, rounds: int, folder: Path) -> Measurement:
    workload = Workload(clients=clients, cohort=_COHORT, train_examples=clients * each)
    out = folder / f"scale-{clients}-{each}"
    with umbel_command.start("umbel", workload, rounds, out) as child, MemoryWatch(child) as memory:
        wait(child)
    ends, tenth = umbel_command.announced(child)[:-1], max(rounds // 10, 1)

    def resident(times: list[float]) -> float:
        # The sample before counts too, as a fast round may fall between two.
        before = [size for when, size in memory.samples if when < times[0]][-1:]
        during = [size for when, size in memory.samples if times[0] <= when <= times[-1]]
        return statistics.median(before + during)

    return Measurement(
        warm_median(umbel_command.round_ends(out, workload)),
        memory.peak,
        resident(ends[tenth - 1 : 2 * tenth]),
        resident(ends[-tenth - 1 :]),
    )
