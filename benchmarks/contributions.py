"""Valuing ten rounds of eight MNIST clients, against loading and evaluating each coalition in turn.

    python benchmarks/contributions.py [--model cnn-square] [--rounds 10] [--usage 1] [--run DIR]

Both ways use one thread, are timed by the process's CPU time, and take turns by the round, so that
other work on the machine slows both alike. The plain way is given every ordinary advantage: inputs
that are ready in memory, one reused module, inference mode, the allocator's settings, and the
fastest of several batch sizes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness.table import markdown, verdict

from umbel.analysis.contributions import shapley
from umbel.analysis.contributions.utility import Utility
from umbel.analysis.contributions.valuation import value_clients
from umbel.analysis.trained import TrainedRun
from umbel.common.config.contributions import Contributions
from umbel.common.evaluation.scoring import placement
from umbel.common.util.memory import keep_freed_memory
from umbel.server.techniques.kept_rounds import KeptRound
from umbel.simulation import simulate

CLIENTS = 8
BATCH_SIZES = (64, 125, 250, 500, 1000, 2500, 10_000)


def train(folder: Path, model: str, rounds: int) -> None:
    experiment = {
        "rounds": rounds,
        "data": {"source": "mnist"},
        "partition": {"clients": CLIENTS, "scheme": "dirichlet", "alpha": 0.5},
        "model": {"name": model},
        "train": {"steps": 100, "batch_size": 64, "optimizer": "adam", "lr": 1e-3},
        "checkpoint": {"keep_rounds": 1},
    }
    simulate(experiment, out=folder, resume=True, device="cpu")


class InTurn:
    """The plain way. Its seconds do not include reading the data."""

    def __init__(self, folder: Path, usage: float) -> None:
        run = TrainedRun.load(folder, {})
        self._model, self._layout = run.model.eval(), run.layout
        examples = Utility.of_run(folder, run, Contributions(usage=usage)).examples
        rows = torch.arange(len(examples))
        self._inputs, self._labels = examples.batch(rows, *placement(run.model))
        self._left = {kept.number: kept for kept in KeptRound.all_in(folder, run.layout)}
        trials = [(self._seconds_at(size), size) for size in BATCH_SIZES * 3]
        self._batch_size = min(trials)[1]
        self.totals, self.seconds = np.zeros(CLIENTS), 0.0

    def value_round(self, number: int) -> None:
        if (kept := self._left.pop(number, None)) is None:
            return
        began = time.process_time()
        states = [self._layout.tensors(kept.load(member.model)) for member in kept.participants]
        counts = [member.examples for member in kept.participants]
        self._model.load_state_dict(self._layout.tensors(kept.load("start")))
        table = [self._accuracy(self._batch_size)]
        for coalition in range(1, 2**CLIENTS):
            members = [n for n in range(CLIENTS) if coalition >> n & 1]
            whole = sum(counts[n] for n in members)
            mean = {k: sum(states[n][k] * (counts[n] / whole) for n in members) for k in states[0]}
            self._model.load_state_dict(mean)
            table.append(self._accuracy(self._batch_size))
        self.totals += shapley.exact(lambda _: table, CLIENTS)
        self.seconds += time.process_time() - began

    @torch.inference_mode()
    def _accuracy(self, size: int) -> float:
        guesses = torch.cat([self._model(batch).argmax(1) for batch in self._inputs.split(size)])
        return int((guesses == self._labels).sum()) / len(guesses)

    def _seconds_at(self, size: int) -> float:
        began = time.process_time()
        self._accuracy(size)
        return time.process_time() - began


def batched(folder: Path, options: Contributions, plain: InTurn) -> tuple[np.ndarray, float]:
    """Each client's total, and the seconds with reading the data."""
    began = time.process_time() - plain.seconds
    found = value_clients(folder, options, "cpu", progress=lambda n, _: plain.value_round(n))
    seconds = time.process_time() - plain.seconds - began
    return np.array([total.value for total in found.totals]), seconds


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
        in_turn = InTurn(folder, usage)
        in_full = batched(folder, Contributions(usage=usage), in_turn)
        skipping = batched(folder, Contributions(usage=usage, skip=1), in_turn)
    truth, plain, fast = in_turn.totals, in_turn.seconds, in_full[1]
    found = {
        "Each coalition in turn": (truth, plain),
        "`umbel contributions`": in_full,
        "with `--skip 1`": skipping,
    }
    rows = [
        [way, f"{spent:.1f}", f"{plain / spent:.2f}", f"{np.linalg.norm(values - truth):.1e}"]
        for way, (values, spent) in found.items()
    ]
    title = f"{arguments.model}, {arguments.rounds} rounds of 8 clients, usage {usage:g}"
    header = ["Way", "CPU seconds", "Times as fast", "Distance of the totals"]
    print(markdown(title, header, rows, verdict("3 times as fast", plain >= 3 * fast)))


if __name__ == "__main__":
    main()
