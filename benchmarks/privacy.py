"""Accuracy under differential privacy, and the cost of a private step against Opacus.

python benchmarks/privacy.py [step] [recipe] [examples] [distributed]
"""

import logging
import statistics
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from harness.parts import run_parts
from harness.table import markdown, verdict
from torch.utils.data import DataLoader, TensorDataset

from umbel.common.data.loading import load_data
from umbel.common.launch.experiment_file import load_experiment
from umbel.common.models import build_model, find_factory
from umbel.common.techniques import client_parts
from umbel.common.tensors.devices import CPU
from umbel.common.training.assignment import Download
from umbel.common.training.job import Job
from umbel.common.training.local_model import LocalModel
from umbel.common.training.problem import Problem
from umbel.common.training.trainer import train
from umbel.common.util.memory import keep_freed_memory
from umbel.simulation import simulate

EXAMPLES = Path(__file__).parent.parent / "examples"


def final(example: str) -> pd.Series:
    changes = {"simulation.threads": 1, "evaluation.every": 10**6}
    return simulate(EXAMPLES / f"{example}.toml", changes=changes).metrics.iloc[-1]


def row(label: str, found: pd.Series) -> list[str]:
    return [label, f"{found.test_accuracy:.2%}", f"{found.epsilon:.4f}"]


def recipe() -> str:
    from opacus.accountants import RDPAccountant

    theirs = RDPAccountant()
    for _ in range(15 * 250):
        theirs.step(noise_multiplier=1.3, sample_rate=1 / 250)
    note = f"Opacus' accountant gives {theirs.get_epsilon(1e-5):.4f} for these steps."
    rows = [row("private-opacus", final("private-opacus"))]
    return markdown("Opacus' recipe", ["Example", "Test accuracy", "Epsilon"], rows, note)


def examples() -> str:
    rows = [row(name, final(name)) for name in ("private", "private-clients")]
    return markdown("Whole-run budgets", ["Example", "Test accuracy", "Epsilon"], rows, "")


def distributed() -> str:
    """The same budget, with the noise added by the server or by the sites."""
    sites = load_experiment(EXAMPLES / "private-sites.toml", {}).table()
    del sites["privacy"]["colluders"]
    trusted = {key: value for key, value in sites.items() if key != "secure_aggregation"}
    plain = {key: value for key, value in trusted.items() if key != "privacy"}
    everyone = {"secure_aggregation.min_clients": 20}
    sampled = {"partition.clients": 200, "strategy.clients_per_round": 20}
    set_ups = [
        ("20 of 20", "nobody", plain, {}),
        ("20 of 20", "a trusted server", trusted, {}),
        ("20 of 20", "sites; 14 must stay", sites, {}),
        ("20 of 20", "sites; all must stay", sites, everyone),
        ("20 of 200", "a trusted server", trusted, sampled),
        ("20 of 200", "sites; 14 must stay, 2 jobs each", sites, sampled | {"privacy.jobs": 2}),
    ]
    rows = []
    for clients, who, table, changes in set_ups:
        # The noise follows from the seed, so that the figures repeat.
        changes = changes | ({"privacy.repeatable": True} if "privacy" in table else {})
        changes |= {"simulation.threads": 1, "evaluation.every": 10**6}
        runs = [simulate(table, changes=changes | {"seed": seed}).metrics for seed in range(3)]
        found = [run.test_accuracy.iloc[-1] for run in runs]
        spent = f"{max(run.epsilon.max() for run in runs):.3f}" if "privacy" in table else ""
        each = ", ".join(f"{100 * accuracy:.1f}" for accuracy in found)
        rows.append([clients, who, f"{statistics.mean(found):.1%} ({each})", spent])
    header = ["Clients a round", "Noise added by", "Test accuracy", "Epsilon"]
    return markdown("Distributed noise", header, rows, "")


def step_ms(model_name: str, batch_size: int) -> dict[str, float]:
    """Umbel's step and Opacus' in each set-up, in turns of one epoch over 6,000 examples."""
    changes = {"model.name": model_name, "train.batch_size": batch_size}
    changes |= {"data.train_examples": 6000, "train.lr": 0.01}
    experiment = load_experiment(EXAMPLES / "private-opacus.toml", changes)
    problem = Problem.of(experiment, data := load_data(experiment.data, Path()), Path())
    new_model = partial(build_model, find_factory(experiment.model, Path()), experiment, data)
    share, ours = problem.training_share(0), new_model()
    local = LocalModel(experiment, problem.task, ours, [CPU], data.input_shape)
    start = Download(problem.layout(ours).snapshot(ours.state_dict()), None, False, {})

    def umbel_epoch() -> None:
        job = Job(local, 0, {"server-round": 1}, start, torch.arange(len(share)), lambda: share)
        train(job.with_parts(client_parts(experiment)).planned())

    ready = share.batch(torch.arange(len(share)), CPU, torch.float32)
    epochs = {"umbel": umbel_epoch}
    for mode, layout in product(("hooks", "ghost"), (torch.contiguous_format, torch.channels_last)):
        epochs[f"{mode} {layout}"] = opacus_epoch(new_model(), *ready, batch_size, mode, layout)
    times, steps = {name: [] for name in epochs}, -(-len(share) // batch_size)
    for _ in range(8):
        for name, epoch in epochs.items():
            began = time.perf_counter()
            epoch()
            times[name].append((time.perf_counter() - began) / steps * 1e3)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    return {
        kind: min(ms for name, ms in medians.items() if name.startswith(kind))
        for kind in ("umbel", "hooks", "ghost")
    }


def opacus_epoch(model, inputs, labels, batch_size, mode, layout):
    """With its inputs ready, its batches drawn in one call, and noise that is not secret."""
    from opacus import PrivacyEngine

    loss = torch.nn.CrossEntropyLoss()
    model, optimizer, *own_loss, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        data_loader=DataLoader(TensorDataset(inputs, labels), batch_size),
        criterion=loss,
        noise_multiplier=1.3,
        max_grad_norm=1.5,
        grad_sample_mode=mode,
    )
    (loss,) = own_loss or [loss]

    def epoch() -> None:
        for _ in range(len(loader)):
            rows = (torch.rand(len(labels)) < 1 / len(loader)).nonzero()[:, 0]
            optimizer.zero_grad()
            loss(model(inputs[rows].to(memory_format=layout)), labels[rows]).backward()
            optimizer.step()

    return epoch


def step() -> str:
    rows = []
    for name, size in (("mlp", 64), ("cnn-opacus", 240), ("lenet5", 64)):
        found = step_ms(name, size)
        ratio = min(found["hooks"], found["ghost"]) / found["umbel"]
        cells = [f"{ms:.1f}" for ms in found.values()]
        rows.append(
            [f"{name}, batch {size}", *cells, f"{ratio:.2f} ({verdict('1.2', ratio >= 1.2)})"]
        )
    header = ["Model", "Umbel, ms", "Opacus' hooks, ms", "Its ghost clipping, ms", "Speed-up"]
    return markdown("A private step", header, rows, "Opacus has the better of two memory layouts.")


def main() -> None:
    torch.set_num_threads(1)
    # As in any run of Umbel's. Opacus gains from it too.
    keep_freed_memory()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    run_parts(__doc__, step, recipe, examples, distributed)


if __name__ == "__main__":
    main()
