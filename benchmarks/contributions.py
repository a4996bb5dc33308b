"""Valuing ten rounds of eight MNIST clients, against loading and evaluating each coalition in turn.

    python benchmarks/contributions.py [--model cnn-square] [--rounds 10] [--usage 1] [--run DIR]

Both ways use one thread, and are timed by the process's CPU time. The plain way is given every
ordinary advantage: inputs that are ready in memory, one reused module, inference mode, the
allocator's settings, and the fastest of several batch sizes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness.table import markdown, verdict

from umbel.analysis import shapley
from umbel.analysis.contributions import value_clients
from umbel.analysis.trained import TrainedRun
from umbel.analysis.utility import Utility
from umbel.common.contribution_schema import Contributions
from umbel.common.evaluation import placement
from umbel.server.kept_rounds import KeptRound
from umbel.simulation import simulate
from umbel.simulation.allocator import keep_freed_memory

BATCH_SIZES = (64, 125, 250, 500, 1000, 2500, 10_000)


def train(folder: Path, model: str, rounds: int) -> None:
    experiment = {
        "rounds": rounds,
        "data": {"source": "mnist"},
        "partition": {"clients": 8, "scheme": "dirichlet", "alpha": 0.5},
        "model": {"name": model},
        "train": {"steps": 100, "batch_size": 64, "optimizer": "adam", "lr": 1e-3},
        "checkpoint": {"keep_rounds": 1},
    }
    simulate(experiment, out=folder, resume=True, device="cpu")


@torch.inference_mode()
def in_turn(folder: Path, usage: float) -> tuple[np.ndarray, float]:
    """Each client's total, and the seconds taken once the data is ready."""
    run = TrainedRun.load(folder, {})
    model, examples = run.model.eval(), Utility.of_run(folder, run, Contributions(usage=usage))
    rows = torch.arange(len(examples.examples))
    inputs, labels = examples.examples.batch(rows, *placement(model))

    def accuracy(size: int) -> float:
        guesses = torch.cat([model(batch).argmax(1) for batch in inputs.split(size)])
        return int((guesses == labels).sum()) / len(labels)

    def seconds_at(size: int) -> float:
        began = time.process_time()
        accuracy(size)
        return time.process_time() - began

    size = min(BATCH_SIZES, key=lambda size: min(seconds_at(size) for _ in range(3)))
    totals, began = np.zeros(8), time.process_time()
    for kept in KeptRound.all_in(folder, run.layout):
        states = [run.layout.tensors(kept.load(member.model)) for member in kept.participants]
        counts = [member.examples for member in kept.participants]
        model.load_state_dict(run.layout.tensors(kept.load("start")))
        table = [accuracy(size)]
        for coalition in range(1, 2**8):
            members = [n for n in range(8) if coalition >> n & 1]
            whole = sum(counts[n] for n in members)
            mean = {k: sum(states[n][k] * (counts[n] / whole) for n in members) for k in states[0]}
            model.load_state_dict(mean)
            table.append(accuracy(size))
        totals += shapley.exact(lambda _, table=table: table, 8)
    return totals, time.process_time() - began


def batched(folder: Path, options: Contributions) -> tuple[np.ndarray, float]:
    """The seconds include reading the data."""
    began = time.process_time()
    totals = value_clients(folder, options, "cpu").totals
    return np.array([total.value for total in totals]), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="cnn-square")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--usage", type=float, default=1.0)
    parser.add_argument("--run", type=Path, help="keep the run here, and reuse it")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder, usage = arguments.run or Path(scratch), arguments.usage
        train(folder, arguments.model, arguments.rounds)
        found = {
            "Each coalition in turn": in_turn(folder, usage),
            "`umbel contributions`": batched(folder, Contributions(usage=usage)),
            "with `--skip 1`": batched(folder, Contributions(usage=usage, skip=1)),
        }
    (truth, plain), (_, fast), _ = found.values()
    rows = [
        [way, f"{spent:.1f}", f"{plain / spent:.2f}", f"{np.linalg.norm(values - truth):.1e}"]
        for way, (values, spent) in found.items()
    ]
    title = f"{arguments.model}, {arguments.rounds} rounds of 8 clients, usage {usage:g}"
    header = ["Way", "CPU seconds", "Times as fast", "Distance of the totals"]
    print(markdown(title, header, rows, verdict("3 times as fast", plain >= 3 * fast)))


if __name__ == "__main__":
    main()
