"""Adam and AdamW for a stack of clients: torch's fused kernel, without an optimiser for each."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from umbel.common.config.sections import MOST_FACTOR
from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.storage import Tree
from umbel.common.training.job import Job
from umbel.simulation.batched.dense_head import Gradient

MOMENTS = ("exp_avg", "exp_avg_sq")
EPSILON = 1e-8


class StackedAdam:
    def __init__(self, jobs: Sequence[Job], start: Tensors) -> None:
        """`start` holds the stacked weights to step, and is left as it is."""
        self._jobs, self._settings = jobs, jobs[0].model.experiment.train
        self.weights = {n: s.clone(memory_format=torch.contiguous_format) for n, s in start.items()}
        device = jobs[0].model.device
        self._counts = torch.zeros(len(jobs), device=device)
        # For each client and weight: the weight, its moments and its count of steps.
        self._rows: list[dict[str, tuple[Tensor, ...]]] = []
        for client, (job, count) in enumerate(zip(jobs, self._counts, strict=True)):
            self._rows.append({})
            for name, stack in self.weights.items():
                moments = torch.zeros_like(stack[0]), torch.zeros_like(stack[0])
                if saved := job.download.state.get("optimizer", {}).get(name):
                    for own, key in zip((*moments, count), (*MOMENTS, "step"), strict=True):
                        own.copy_(saved[key])
                self._rows[client][name] = stack[client], *moments, count

    def step(self, number: int, gradients: dict[str, Gradient], weights: Tensors) -> None:
        settings = self._settings
        kernel = torch._fused_adam_ if settings.optimizer == "adam" else torch._fused_adamw_
        clients = len(next(iter(weights.values())))
        self._counts[:clients] += 1
        by_client = zip(*map(_of_each_client, gradients.values()), strict=True)
        for job, rows, own in zip(self._jobs, self._rows, by_client, strict=False):
            stepped, means, squares, counts = zip(*(rows[name] for name in gradients), strict=True)
            kernel(
                *(stepped, own, means, squares, (), counts),
                lr=min(job.rates[number], MOST_FACTOR),
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=settings.weight_decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )

    def state(self, client: int) -> Tree:
        rows = self._rows[client]
        return {
            name: dict(zip((*MOMENTS, "step"), rows[name][1:], strict=True)) if name in rows else {}
            for name in self._jobs[client].model.weights
        }


def _of_each_client(gradient: Gradient) -> Iterable[Tensor]:
    """A product is formed only in its turn, so that it is still in the cache for the step."""
    if isinstance(gradient, Tensor):
        return gradient.contiguous().unbind()
    return map(torch.mm, gradient[0].mT.unbind(), gradient[1].unbind())
