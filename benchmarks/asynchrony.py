"""Asynchronous methods and client selection against FedAvg, and the cost of the virtual clock.

python benchmarks/asynchrony.py [methods] [selection] [lattice] [thousand] [pace]
"""

import gc
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from harness.parts import run_parts
from harness.processes import Child, free_port, wait
from harness.table import markdown, verdict

from umbel.common.tensors.layout import Snapshot
from umbel.server.rounds.open_jobs import OpenJobs
from umbel.simulation import simulate
from umbel.simulation.grids.local import LazyGrid
from umbel.simulation.grids.virtual_clock import VirtualGrid

EXAMPLES = Path(__file__).parent.parent / "examples"
SEEDS, TARGET = range(3), 0.8
# So that both forms of QuAFL run to the same time.
TO_THE_END = ("stop.accuracy", 1.0)


@cache
def runs(example: str, *changes: tuple[str, Any]) -> list[pd.DataFrame]:
    print("Running", example, *changes, file=sys.stderr)
    shared = dict(changes) | {"simulation.threads": 1}
    file = EXAMPLES / f"async-{example}.toml"
    return [simulate(file, changes=shared | {"seed": seed}).metrics for seed in SEEDS]


def to_target(label: str, found: list[pd.DataFrame]) -> list[str]:
    if not all((metrics.test_accuracy >= TARGET).any() for metrics in found):
        best = ", ".join(f"{metrics.test_accuracy.max():.1%}" for metrics in found)
        return [label, f"not in every run (at best {best})", "", ""]
    first = pd.DataFrame([m[m.test_accuracy >= TARGET].iloc[0] for m in found])
    each = ", ".join(f"{seconds:.0f}" for seconds in first.virtual_time)
    megabytes = (first.bytes_up + first.bytes_down).mean() / 1e6
    times = f"{first.virtual_time.mean():.0f} ({each})"
    return [label, times, f"{megabytes:,.0f}", f"{first.local_steps.mean():,.0f}"]


def table(title: str, set_ups: dict[str, list[pd.DataFrame]]) -> str:
    header = ["Set-up", "Virtual seconds to 80%", "MB", "Local steps"]
    rows = [to_target(label, found) for label, found in set_ups.items()]
    return markdown(title, header, rows, "Means of three seeds.")


def methods() -> str:
    set_ups = {"FedAvg": runs("fedavg"), "FedBuff": runs("fedbuff")}
    return table("Methods", set_ups | {"QuAFL, 12-bit lattice": runs("quafl", TO_THE_END)})


def selection() -> str:
    set_ups = {}
    for example in ("fedavg", "fedbuff"):
        set_ups[f"{example}, uniform"] = runs(example)
        for name in ("active", "oort", "pisces"):
            set_ups[f"{example}, {name}"] = runs(example, ("selection.name", name))
    return table("Selection", set_ups)


def lattice() -> str:
    """The unquantized links are faster by 32 / 12, so that both take the same steps."""
    exact = [(f"compression.{way}.codec", "identity") for way in ("up", "down")]
    exact += [(f"timing.{way}_mbps", 10 * 32 / 12) for way in ("up", "down")]
    coded, plain = (
        pd.Series([metrics.test_accuracy.iloc[-1] for metrics in found]).mean()
        for found in (runs("quafl", TO_THE_END), runs("quafl", TO_THE_END, *exact))
    )
    met = verdict("within 1 point", abs(coded - plain) <= 0.01)
    return f"QuAFL ends at {coded:.2%} with the lattice, and {plain:.2%} without ({met})\n"


def thousand() -> str:
    """The clock's time is all that its Grid and the list of open jobs take, less the jobs' own."""
    spent, inside, models = Counter[str](), ["run"], []

    def timed(account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            inside.append(account)
            began = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                inside.pop()
                spent[account] += (took := time.perf_counter() - began)
                spent[inside[-1]] -= took

        return call

    for name in ("send", "first", "watch", "receive", "sleep"):
        setattr(VirtualGrid, name, timed("clock", getattr(VirtualGrid, name)))
    for name in ("idle", "send", "close"):
        setattr(OpenJobs, name, timed("clock", getattr(OpenJobs, name)))
    LazyGrid.receive = timed("jobs", LazyGrid.receive)
    cancel_all = OpenJobs.cancel_all

    def count_models(jobs: OpenJobs) -> None:
        gc.collect()
        models.append(sum(type(item) is Snapshot for item in gc.get_objects()))
        cancel_all(jobs)

    OpenJobs.cancel_all = count_models
    changes = {
        "partition.clients": 1000,
        "strategy.concurrency": 1000,
        "train.lr": 0.05,
        "strategy.buffer": 50,
        "simulation.batched": False,
    }
    changes |= {"train.steps": 5, "stop.accuracy": 1.0, "evaluation.every_s": 1e9}
    lasts = [
        simulate(EXAMPLES / "async-fedbuff.toml", changes=changes | {"rounds": n}).metrics.iloc[-1]
        for n in (50, 150)
    ]
    share = spent["clock"] / sum(last.elapsed_s for last in lasts)
    return (
        f"1,000 clients at a time: the clock takes {share:.1%} of the time "
        f"({verdict('under 5%', share < 0.05)}), and the process holds {models[0]} models after "
        f"50 rounds and {models[1]} after 150\n"
    )


_PACE = """
rounds = 40
train.steps = 10
strategy = {strategy}
timing = {{speeds = "table", devices = {devices}, rehearse = 1.0, wait_s = 0.05}}
"""


def pace() -> str:
    """Four real clients whose jobs take 0.1 s, or one of them 1 s."""

    def round_s(strategy: str, slowest: float) -> str:
        devices = ", ".join(f"{{step_s = {seconds}}}" for seconds in (slowest, 0.01, 0.01, 0.01))
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            file, address = Path(folder, "pace.toml"), f"127.0.0.1:{free_port()}"
            file.write_text(_PACE.format(strategy=strategy, devices=f"[{devices}]"))
            out, joining = Path(folder, "run"), ("--server", address, "--state", folder)
            scripts = Path(sys.executable).parent
            commands = [[scripts / "flower-server", file, "--out", out, "--address", address]]
            commands += [[scripts / "fl-client", "--cid", cid, *joining] for cid in range(4)]
            on_cpu = ([*map(str, each), "--device", "cpu"] for each in commands)
            wait(*(stack.enter_context(Child(each)) for each in on_cpu))
            return f"{pd.read_csv(out / 'metrics.csv').elapsed_s.diff()[15:].mean():.2f}"

    strategies = {
        "FedAvg": '{name = "fedavg"}',
        "FedBuff, buffer 2": '{name = "fedbuff", buffer = 2}',
        "QuAFL, 2 a round": '{name = "quafl", clients_per_round = 2}',
    }
    rows = [[name, round_s(keys, 0.01), round_s(keys, 0.1)] for name, keys in strategies.items()]
    header = ["Strategy", "All alike", "One ten times slower"]
    return markdown("Over gRPC", header, rows, "Mean seconds a round, once warm.")


def main() -> None:
    torch.set_num_threads(1)
    run_parts(__doc__, methods, selection, lattice, pace, thousand)


if __name__ == "__main__":
    main()
