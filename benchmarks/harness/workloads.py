"""The simulated workloads, each an Umbel experiment, and their targets."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    model: str = "mlp"
    clients: int = 100
    cohort: int = 10
    batch_size: int = 10
    lr: float = 0.05
    momentum: float = 0.0
    alpha: float | None = None
    train_examples: int | None = None
    peers: tuple[str, ...] = ("flower", "pfl", "pfl-threads", "loop")
    # How many times faster than the fastest of the peers Umbel should be.
    target: float = 1.0

    def experiment(self, rounds: int) -> dict[str, Any]:
        subset = {"train_examples": self.train_examples} if self.train_examples else {}
        scheme = {"scheme": "dirichlet", "alpha": self.alpha} if self.alpha else {}
        return {
            "rounds": rounds,
            "data": {"source": "fashion-mnist", **subset},
            "partition": {"clients": self.clients, **scheme},
            "model": {"name": self.model},
            "train": {"batch_size": self.batch_size, "lr": self.lr, "momentum": self.momentum},
            "strategy": {"clients_per_round": self.cohort},
            "evaluation": {"every": rounds},
        }


WORKLOADS = {
    "mlp100": Workload(target=4),
    "lenet100": Workload(model="lenet5", batch_size=32, target=1.8),
    "mlp1000": Workload(clients=1000, cohort=100, target=5),
    # With this momentum, 0.005 takes steps as long as 0.05 does without.
    "dirichlet": Workload(alpha=0.5, momentum=0.9, lr=0.005, target=2),
    "gru": Workload(model="harness.nets:gru", batch_size=32, lr=0.2, peers=("flower",)),
}
LAUNCH_WORKLOAD = "mlp100"
LAUNCH_TARGET = 3.0
