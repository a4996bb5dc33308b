"""DP-SGD (Abadi et al., 2016): clip each example's gradient, and add noise to their sum."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.config.privacy import Privacy
from umbel.common.privacy.accounting import Spending, noise_for
from umbel.common.privacy.layer_gradients import clipped_sums
from umbel.common.privacy.sampling import poisson_batches, secret_for
from umbel.common.tasks.task import Task
from umbel.common.techniques.example_gradients import ExampleGradients
from umbel.common.tensors.batch import Batch
from umbel.common.tensors.devices import to_device
from umbel.common.tensors.randomness import generators_saved_once, seeded
from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.storage import Tree
from umbel.common.training.batches import BatchPlan, batch_sizes
from umbel.common.training.client_part import ClientPart, ClippedSums, Loader
from umbel.common.training.gradients import GradientRule

# By default a chunk's gradients take at most this many values.
_MOST_VALUES, _MOST_CHUNK = 2**26, 512


class DpSgd(ClientPart):
    settings: Privacy
    is_batched = True

    @classmethod
    def check_model(cls, settings: Privacy, model: nn.Module, task: Task, like: Batch) -> None:
        ExampleGradients.of(model, task, lambda: like)

    def plan(self, usual: Callable[[], BatchPlan]) -> BatchPlan:
        """As many steps as without privacy, each on a Poisson sample of the client's own rows."""
        job, train = self.job, self.job.model.experiment.train
        self._secret = secret_for(self.settings, job.model.experiment.seed, *job.position)
        fixed, per_epoch = batch_sizes(len(job.rows), train, batch_norm=False)
        steps, self._rate = len(fixed), 1 / per_epoch
        self._noise = noise_for(self.settings, self._rate, steps)
        order, sizes = poisson_batches(len(job.rows), steps, self._rate, self._secret)
        job.rng = np.random.default_rng([self._secret.seed() for _ in range(4)])
        return BatchPlan(order, sizes, per_epoch, 0 if train.steps else steps - per_epoch)

    def cost(self, steps: int) -> Spending:
        return Spending(self._noise, self._rate, steps)

    def running(self) -> AbstractContextManager[None]:
        return generators_saved_once()

    def loader(self, usual: Loader) -> Loader:
        """Gives only where a batch lies in the plan: `gradient` loads it a chunk at a time."""
        self._load = usual
        return lambda start, end: (torch.tensor(start), torch.tensor(end))

    def gradient(self, inner: GradientRule, model: nn.Module, batch: Batch) -> Tensor:
        return self._add_noise(partial(self._clipped_sums, inner, *map(int, batch)))

    def cohort_gradient(
        self, clipped: ClippedSums, inner: GradientRule, model: nn.Module, batch: Batch
    ) -> Tensor:
        return self._add_noise(clipped)

    def _add_noise(self, clipped: ClippedSums) -> Tensor:
        """Fill `.grad`, and give the loss."""
        device, expected = self.job.model.device, len(self.job.rows) * self._rate
        sizes = [weight.numel() for weight in self.weights.values()]
        noise = self._secret.normal(sum(sizes), self._noise * self.settings.clip / expected)
        # With dropout that the server could work out, one example would shift all masks.
        loss, sums = clipped(self._secret.seed())
        # Noise meets the sum in float64, and rounding then hides the gaps between its values.
        noise = to_device(noise, device, torch.float32 if device.type == "mps" else torch.float64)
        for (name, weight), total in zip(self.weights.items(), noise.split(sizes), strict=True):
            if name in sums:
                total.add_(sums[name].view(-1), alpha=1 / expected)
            weight.grad = total.to(weight.dtype).view(weight.shape)
        return loss

    def save(self) -> Tree:
        # With a state, tickets show that the client has trained, and so that a ledger is lost.
        return {"is_private": True}

    def _clipped_sums(
        self, inner: GradientRule, start: int, end: int, seed: int
    ) -> tuple[Tensor, Tensors]:
        local, gradients = self.job.model, self._gradients
        chunk = self.settings.chunk or min(_MOST_VALUES // gradients.way.values, _MOST_CHUNK) or 1
        chunk = min(chunk, local.experiment.train.micro_batch or chunk)
        loss, sums = torch.zeros((), device=local.device), Tensors()
        with seeded(seed, local.device):
            for low in range(start, end, chunk):
                high = min(low + chunk, end)
                mean, found = gradients(inner, self._load(low, high))
                for name, part in clipped_sums(found, self.settings.clip).items():
                    sums[name] = sums[name].add_(part) if name in sums else part
                loss += mean * ((high - low) / (end - start))
        return loss, sums

    @cached_property
    def _gradients(self) -> ExampleGradients:
        job, local = self.job, self.job.model
        return ExampleGradients.of(
            self.model, local.task, lambda: local.batch(job.examples(), torch.arange(1))
        )
