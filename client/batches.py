"""Which of a client's rows each step of a round uses."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from umbel.common import schema


@dataclass(frozen=True)
class BatchPlan:
    # Row numbers within the client's share, for all steps one after another.
    order: Tensor
    sizes: list[int]
    steps_per_epoch: int
    # The training loss is the mean over the steps from this one on: the last epoch, or all.
    scored_from: int


def plan_batches(
    examples: int, settings: schema.Train, rng: np.random.Generator, *, batch_norm: bool = False
) -> BatchPlan:
    size = min(settings.batch_size, examples)
    if settings.steps is not None:
        sizes, steps_per_epoch = [size] * settings.steps, math.ceil(examples / size)
        scored_from = 0
    else:
        whole, rest = divmod(examples, size)
        epoch = [size] * whole + [rest] * bool(rest)
        if batch_norm and rest == 1:
            # Batch norm cannot train on a single example.
            epoch[-2:] = [size + 1]
        sizes, steps_per_epoch = epoch * (settings.epochs or 1), len(epoch)
        scored_from = len(sizes) - steps_per_epoch
    needed = sum(sizes)
    passes = [rng.permutation(examples) for _ in range(math.ceil(needed / examples))]
    order = torch.from_numpy(np.concatenate(passes)[:needed])
    return BatchPlan(order, sizes, steps_per_epoch, scored_from)
