"""Where batching stops paying: one core's time for a group of five clients, on each path.

    python benchmarks/batching_gain.py

The limits on convolutions in choose_path.py and compiled/network.py rest on this, and are lifted.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from umbel.simulation import choose_path as paths
from umbel.simulation import simulate
from umbel.simulation.batched.tracing import trace
from umbel.simulation.compiled import network

WIDTHS = (4, 8, 16, 32, 64)
PATHS = ({"simulation.batched": False}, {"simulation.compiled": False}, {})


def convolutional(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(2 * width * 49, 10)),
    )


def seconds(width: int, path: dict[str, bool], data: TensorDataset) -> float:
    changes = {"rounds": 5, "partition.clients": 5, "train.steps": 4, "train.batch_size": 32}
    changes |= path | {"simulation.threads": 1, "evaluation.every": 5}
    metrics = simulate(
        changes=changes,
        model=lambda input_shape, num_classes: convolutional(width),
        train_data=data,
        test_data=TensorDataset(*data[:10]),
        device="cpu",
    ).metrics
    return float(metrics.elapsed_s.diff()[1:-1].median())


if __name__ == "__main__":
    paths._MOST_CONVOLUTION_WORK = network._MOST_CONVOLUTION_WORK = 10**12
    images = TensorDataset(torch.randn(640, 1, 28, 28), torch.arange(640) % 10)
    print(
        "| Multiply-adds an example | Ordinary, s | Stacked, s | Compiled, s |\n|---|---|---|---|"
    )
    for width in WIDTHS:
        work = trace(convolutional(width), images[:2][0]).convolution_work
        times = " | ".join(f"{seconds(width, path, images):.3f}" for path in PATHS)
        print(f"| {work:,} | {times} |", flush=True)
