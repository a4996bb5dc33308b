"""Each client's own optimiser and gradient hooks, around one stacked forward and backward pass."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from umbel.common.tensors.batch import Batch
from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.storage import Tree
from umbel.common.training.gradients import GradientRule
from umbel.common.training.job import Job
from umbel.common.training.optimizers import build_optimizer, optimizer_state, take_step
from umbel.simulation.batched.dense_head import Gradient, whole

# Each client's hooks wait on Python's stack while the later clients' are called.
MOST_CLIENTS = 64
_NO_BATCH = torch.empty(0), torch.empty(0)


class OwnSteps:
    """The weights of each job's module must be its row of the stacks."""

    def __init__(self, jobs: Sequence[Job], generators: Sequence[torch.Generator]) -> None:
        self._jobs, self._generators = jobs, generators
        settings = jobs[0].model.experiment.train
        self._optimizers = [
            build_optimizer(settings, job.model.weights, job.download.state.get("optimizer", {}))
            for job in jobs
        ]

    def step(
        self, number: int, clients: int, stacked: Callable[[], tuple[Tensor, dict[str, Gradient]]]
    ) -> Tensor:
        """A hook may act before the gradient is taken, so each one's `inner` enters the next."""
        losses, gradients = torch.empty(0), dict[str, Gradient]()

        def enter(client: int) -> None:
            nonlocal losses, gradients
            if client == clients:
                losses, gradients = stacked()
                return
            job = self._jobs[client]
            rule: GradientRule = partial(plain, client)
            for part in job.using("gradient"):
                rule = partial(part.cohort_gradient, partial(clipped, client), rule)
            rule(job.model.module, _NO_BATCH)
            take_step(self._optimizers[client], job.rates[number])

        def plain(client: int, model: nn.Module, batch: Batch) -> Tensor:
            enter(client + 1)
            for name, found in gradients.items():
                if (weight := self._jobs[client].model.weights[name]).requires_grad:
                    is_whole = isinstance(found, Tensor)
                    weight.grad = (
                        found[client] if is_whole else found[0][client].T @ found[1][client]
                    )
            return losses[client]

        def clipped(client: int, seed: int) -> tuple[Tensor, Tensors]:
            self._generators[client].manual_seed(seed)
            enter(client + 1)
            return losses[client], {name: whole(sums)[client] for name, sums in gradients.items()}

        enter(0)
        return losses

    def state(self, client: int) -> Tree:
        return optimizer_state(self._optimizers[client], self._jobs[client].model.weights)
