"""Scoring a model on examples."""

from typing import NamedTuple

import torch
from torch import nn

from umbel.common.examples import Examples


class Score(NamedTuple):
    examples: int
    loss: float
    accuracy: float
    top5: float

    def named(self, prefix: str) -> dict[str, float]:
        """The figures under their column names."""
        return {f"{prefix}_{name}": getattr(self, name) for name in ("loss", "accuracy", "top5")}


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where a model's inputs go, and in which type."""
    first = next(weight for weight in model.parameters() if weight.is_floating_point())
    return first.device, first.dtype


@torch.no_grad()
def evaluate(model: nn.Module, examples: Examples, batch_size: int) -> Score:
    if len(examples) == 0:
        return Score(0, 0.0, 0.0, 0.0)
    model.eval()
    device, dtype = placement(model)
    sums = []
    for rows in torch.arange(len(examples), device=examples.labels.device).split(batch_size):
        inputs, labels = examples.batch(rows, device, dtype)
        logits = model(inputs).float()
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        sums.append(torch.stack([loss, hits[:, 0].sum(), hits.sum()]))
    return Score(len(examples), *(torch.stack(sums).cpu().double().sum(0) / len(examples)).tolist())
