"""Training a group of prepared jobs as one stacked computation.

The ordinary loop defines the right answer, and this must agree with it but for rounding. Parts run
their own hooks, each on a module whose tensors are its client's rows of the stacks.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.common.data.examples import Examples
from umbel.common.data.images.augmentation import moved
from umbel.common.tensors.devices import to_device
from umbel.common.tensors.raw import Tensors
from umbel.common.training import trainer
from umbel.common.training.assignment import Trained
from umbel.common.training.job import Job
from umbel.simulation.batched.dense_head import Gradient
from umbel.simulation.batched.folded_sgd import FoldedSgd, can_fold
from umbel.simulation.batched.group_mean import group_mean
from umbel.simulation.batched.own_steps import OwnSteps
from umbel.simulation.batched.program import Program
from umbel.simulation.batched.stacked_adam import StackedAdam
from umbel.simulation.batched.stacked_gradients import (
    StackedBatch,
    clipped_gradients,
    plain_gradients,
)
from umbel.simulation.batched.stacked_layers import Pass
from umbel.simulation.batched.timetable import Timetable

# Steps are taken in blocks of about this many examples a client, which are gathered at once.
_BLOCK_ROWS = 100
# Below this many inputs, the first layer is small enough to step directly.
_WIDE_INPUT = 256


def train_stacked(
    program: Program, jobs: Sequence[Job], examples: Examples, shares: Tensor | None
) -> tuple[list[Trained], Tensors | None]:
    return Cohort(program, jobs).train(examples, shares)


class Cohort:
    """One group's training. Its jobs come longest first. With parts, each has its own model."""

    def __init__(self, program: Program, jobs: Sequence[Job]) -> None:
        self._program, self._jobs, self._table = program, jobs, Timetable(jobs)
        self._local = local = jobs[0].model
        self._block = max(_BLOCK_ROWS // self._table.batch_size, 1)
        self._watches_steps = bool(jobs[0].using("after_step") or jobs[0].using("after_epoch"))
        self._generators = [
            torch.Generator("cpu" if local.device.type == "meta" else local.device) for _ in jobs
        ]
        for generator, job in zip(self._generators, jobs, strict=True):
            generator.manual_seed(job.seed)
        is_adam = local.experiment.train.optimizer != "sgd"
        together = not jobs[0].using("running") and (
            not jobs[0].using("gradient") if is_adam else can_fold(program, jobs[0])
        )
        uses_modules = jobs[0].has_module_hooks or self._watches_steps or not together
        self._stacks = self._started() if uses_modules else self._downloaded()
        start = {name: self._stacks[name] for name in local.weights if name in program.used}
        optimizer: FoldedSgd | StackedAdam | None = None
        if together:
            optimizer = (
                StackedAdam(jobs, start)
                if is_adam
                else FoldedSgd(jobs, start, self._weight_to_delay())
            )
            self._stacks |= optimizer.weights
        self._delayed = optimizer.delayed if isinstance(optimizer, FoldedSgd) else {}
        for client, job in enumerate(jobs if uses_modules else ()):
            for name, tensor in job.model.module.state_dict(keep_vars=True).items():
                tensor.data = self._stacks[name][client]
        self._steps = optimizer or OwnSteps(jobs, self._generators)
        self._active = self._stacks

    def train(
        self, examples: Examples, shares: Tensor | None = None
    ) -> tuple[list[Trained], Tensors | None]:
        """Each job's result. With `shares`, a sound mean model comes in place of their own."""
        table, local, jobs = self._table, self._local, self._jobs
        losses = torch.zeros(table.steps, len(jobs), dtype=local.dtype, device=local.device)
        # After a single block from a shared start, the mean needs no client's own matrix.
        is_short = table.steps <= self._block and not local.experiment.train.keep_optimizer
        unfinished = {
            n: layer for n, layer in self._delayed.items() if is_short and layer.is_shared
        }
        with ExitStack() as stack:
            for part in (part for job in jobs for part in job.using("running")):
                stack.enter_context(part.running())
            for first in range(0, table.steps, self._block):
                self._train_block(examples, first, losses)
                for layer in () if unfinished else self._delayed.values():
                    layer.end()
        for client, job in enumerate(jobs if jobs[0].parts else ()):
            job.losses = list(losses[: table.lengths[client], client])
            trainer.call_seeded(job, "finish")
        scores = (losses.T * self._on_device(table.score_weights)).sum(1)
        travelling = {name: self._stacks[name] for name in local.layout.travelling}
        mean = None
        if shares is not None:
            mean = group_mean(local.layout, travelling, unfinished, scores, shares)
        for layer in unfinished.values() if mean is None else ():
            layer.end()
        return self._results(scores, travelling if mean is None else {}), mean

    def _downloaded(self) -> Tensors:
        """Weights that all clients share are not copied."""
        layout, device = self._local.layout, self._local.device
        models = [job.start for job in self._jobs]
        if all(model is models[0] for model in models):
            flat = models[0].weights.to(device).expand(len(models), -1)
        else:
            flat = torch.stack([model.weights for model in models]).to(device)
        return layout.views(flat) | {
            name: torch.stack([model.buffers[name] for model in models]).to(device)
            for name in layout.buffers
        }

    def _started(self) -> Tensors:
        for job in self._jobs:
            job.load()
            trainer.call_seeded(job, "start")
        states = [job.model.module.state_dict() for job in self._jobs]
        return {name: torch.stack([state[name] for state in states]) for name in states[0]}

    def _weight_to_delay(self) -> str | None:
        name = self._program.input_weight
        pays = name and self._block > 1 and self._stacks[name].shape[-1] >= _WIDE_INPUT
        return name if pays and not self._watches_steps else None

    def _train_block(self, examples: Examples, first: int, losses: Tensor) -> None:
        table, steps = self._table, range(first, min(first + self._block, self._table.steps))
        block = self._gathered(examples, table.active[first], slice(steps.start, steps.stop))
        for layer in self._delayed.values():
            rates = np.full(block.shares.shape[:2], np.nan)
            for own, job, length in zip(rates, self._jobs, table.lengths, strict=False):
                left = job.rates[first : min(steps.stop, length)]
                own[: len(left)] = left
            layer.begin(block.inputs.flatten(3), rates)
        for step, *tensors in zip(steps, *(tensor.unbind(1) for tensor in block), strict=True):
            clients = table.active[step]
            sizes: list[int] = table.sizes[:clients, step].tolist()
            width = table.batch_size if self._delayed else max(*sizes, 1)
            if (clients, width) != tensors[0].shape[:2]:
                tensors = [tensor[:clients, :width] for tensor in tensors]
            losses[step, :clients] = found = self._step(step, StackedBatch(*tensors), sizes)
            for job, loss in zip(self._jobs, found if self._watches_steps else (), strict=False):
                job.losses.append(loss)
                trainer.after_step(job)

    def _gathered(self, examples: Examples, clients: int, steps: slice) -> StackedBatch:
        table, local = self._table, self._local
        rows = torch.from_numpy(table.rows[:clients, steps])
        batch = local.batch(examples, rows.flatten())
        if table.moves is not None:
            moves = torch.from_numpy(table.moves[:clients, steps]).flatten(0, 2)
            batch = local.task.augmented(batch, partial(moved, moves=moves))
        inputs, labels = (torch.unflatten(tensor, 0, rows.shape) for tensor in batch)
        if self._jobs[0].using("labels"):
            labels = torch.stack(
                [job.labels(y) for job, y in zip(self._jobs, labels, strict=False)]
            )
        shares = self._on_device(table.loss_weights[:clients, steps, :, None])
        return StackedBatch(inputs, labels, shares)

    def _step(self, number: int, batch: StackedBatch, sizes: list[int]) -> Tensor:
        """Gives the losses of the clients that took it, which are the first ones."""
        clients, program, task = len(sizes), self._program, self._local.task
        if clients != len(next(iter(self._active.values()))):
            self._active = {name: stack[:clients] for name, stack in self._stacks.items()}
        products = {name: layer.product(clients) for name, layer in self._delayed.items()}
        state = Pass(self._active, sizes, self._generators[:clients], products)

        def stacked() -> tuple[Tensor, dict[str, Gradient]]:
            if privacy := self._local.experiment.privacy_of("example"):
                losses, sums = clipped_gradients(program, task, state, batch, privacy.clip)
                return losses, {**sums}
            return plain_gradients(program, task, state, batch)

        if isinstance(self._steps, OwnSteps):
            return self._steps.step(number, clients, stacked)
        losses, gradients = stacked()
        self._steps.step(number, gradients, self._active)
        return losses

    def _results(self, losses: Tensor, stacks: Tensors) -> list[Trained]:
        models = {name: stack.unbind() for name, stack in stacks.items()}
        keeps = self._local.experiment.train.keep_optimizer
        return [
            Trained(
                {name: tensors[client] for name, tensors in models.items()},
                loss,
                {"optimizer": self._steps.state(client)} if keeps else {},
                int(self._table.lengths[client]),
            )
            for client, loss in enumerate(losses)
        ]

    def _on_device(self, values: NDArray[np.float64]) -> Tensor:
        return to_device(torch.from_numpy(values), self._local.device, self._local.dtype)
