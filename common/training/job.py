"""A job: an assignment, and the parts that act on it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from torch import Tensor

from umbel.common.data.images.augmentation import draw_moves
from umbel.common.protocol import jobs
from umbel.common.tensors.randomness import stream
from umbel.common.tensors.storage import Tree
from umbel.common.training.assignment import Assignment, Trained
from umbel.common.training.batches import plan_batches
from umbel.common.training.client_part import ClientPart
from umbel.common.training.part import PartSpec, overriding
from umbel.common.training.schedules import round_rates


@dataclass
class Job(Assignment):
    parts: list[ClientPart] = field(default_factory=list)

    def with_parts(self, specs: Sequence[PartSpec[ClientPart]]) -> Self:
        # Weakly, or a circle would keep each job's tensors until the next garbage collection.
        self.parts = [spec.kind(spec, weakref.proxy(self)) for spec in specs]
        return self

    def planned(self) -> Self:
        """Settle the batches and rates."""
        model, experiment = self.model, self.model.experiment
        self.rng = stream(experiment.seed, "batches", *self.position)
        usual = partial(
            plan_batches,
            len(self.rows),
            experiment.train,
            self.rng,
            batch_norm=model.has_batch_norm,
        )
        self.plan = plan = self.through("plan", usual)()
        rates = round_rates(experiment, self.position[0], len(plan.sizes), plan.steps_per_epoch)
        factor = jobs.number(self.config, jobs.RATE_FACTOR, default=1.0)
        self.rates = [rate * factor for rate in rates]
        if kinds := experiment.train.augment:
            self.moves = draw_moves(len(plan.order), kinds, model.input_shape, self.rng)
        return self

    def load(self) -> None:
        for part in self.parts:
            part.load()
        self.model.layout.load(self.model.module, self.start)

    def using(self, hook: str) -> list[ClientPart]:
        return overriding(self.parts, ClientPart, hook)

    @property
    def has_module_hooks(self) -> bool:
        """Whether a part needs the module before or after the steps, as local layers do."""
        return any(self.using(hook) for hook in ("load", "start", "finish"))

    def through(self, hook: str, inner: Callable[..., Any]) -> Callable[..., Any]:
        """Each part's hook around that of the part before it."""
        for part in self.using(hook):
            inner = partial(getattr(part, hook), inner)
        return inner

    def labels(self, true: Tensor) -> Tensor:
        for part in self.using("labels"):
            true = part.labels(true)
        return true

    def state_after(self, trained: Trained) -> Tree:
        state = self.download.state | trained.state
        for part in self.parts:
            state |= part.save()
        return state
