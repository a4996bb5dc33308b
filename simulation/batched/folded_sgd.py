"""SGD for a stack of clients, with their linear terms folded in.

A linear layer's gradient is not stored: the step is fused into the product that would form it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from umbel.common.tensors.devices import to_device
from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.storage import Tree
from umbel.common.training.client_part import LinearTerm
from umbel.common.training.job import Job
from umbel.simulation.batched.delayed_linear import DelayedLinear
from umbel.simulation.batched.dense_head import Gradient, whole
from umbel.simulation.batched.program import Program


def can_fold(program: Program, job: Job) -> bool:
    terms = job.using("gradient")
    # An offset would move even a weight that has no gradient.
    uses_all = program.used >= job.model.weights.keys()
    return all(isinstance(part, LinearTerm) and uses_all for part in terms)


def linear_terms(job: Job) -> tuple[float, Tensor | None]:
    """The sum of their pulls, and of their offsets."""
    terms = [part for part in job.parts if isinstance(part, LinearTerm)]
    offsets = [offset for term in terms if (offset := term.offset()) is not None]
    return sum(term.pull() for term in terms), sum(offsets[1:], offsets[0]) if offsets else None


class FoldedSgd:
    def __init__(self, jobs: Sequence[Job], start: Tensors, delayed: str | None) -> None:
        """`start` holds the stacked weights to step, and is left as it is."""
        self._jobs, self._start = jobs, start
        self._settings, layout = jobs[0].model.experiment.train, jobs[0].model.layout
        pulls, offsets = zip(*map(linear_terms, jobs), strict=True)
        self._pulls = dict.fromkeys(layout.weights, pulls[0])
        sums = [offset for offset in offsets if offset is not None]
        self._offsets = layout.views(torch.stack(sums)) if sums else {}
        velocities = {
            name: _saved_velocities(jobs, name, stack[0]) for name, stack in start.items()
        }
        self.weights: Tensors = {}
        self._velocities: Tensors = {}
        self.delayed: dict[str, DelayedLinear] = {}
        for name, stack in start.items():
            if name == delayed:
                pull, offset = self._pulls.get(name, 0), self._offsets.get(name)
                layer = DelayedLinear(self._settings, stack, velocities[name], pull, offset)
                self.delayed[name], self.weights[name], velocity = (
                    layer,
                    layer.weights,
                    layer.velocity,
                )
            else:
                self.weights[name] = stack.clone(memory_format=torch.contiguous_format)
                if (velocity := velocities[name]) is None and self._settings.momentum:
                    velocity = torch.zeros_like(self.weights[name])
            if velocity is not None:
                self._velocities[name] = velocity

    def step(self, number: int, gradients: dict[str, Gradient], weights: Tensors) -> None:
        """`weights` are those of the clients that are still training."""
        for name, layer in self.delayed.items():
            layer.record(gradients.pop(name)[0])
        settings, like = self._settings, next(iter(weights.values()))
        rates = [job.rates[number] for job in self._jobs[: len(like)]]
        # A number is quicker than a tensor, but torch refuses one past float32's range.
        alpha, scales = -rates[0], None
        if not (min(rates) == max(rates) < 1e30):
            alpha, scales = (
                -1,
                to_device(torch.from_numpy(np.array(rates)), like.device, like.dtype),
            )
        for name, gradient in gradients.items():
            weight = weights[name]
            has_terms = settings.weight_decay or self._pulls.get(name) or name in self._offsets
            scale = None if scales is None else scales.view(-1, *[1] * (weight.ndim - 1))
            if isinstance(gradient, tuple) and not (has_terms or settings.momentum):
                errors = gradient[0] if scale is None else gradient[0] * scale
                weight.baddbmm_(errors.mT, gradient[1], alpha=alpha)
            else:
                direction = self._direction(name, weight, gradient, bool(has_terms))
                weight.add_(direction if scale is None else direction * scale, alpha=alpha)

    def state(self, client: int) -> Tree:
        velocities = self._velocities
        return {
            name: {"momentum_buffer": velocities[name][client]} if name in velocities else {}
            for name in self._jobs[client].model.weights
        }

    def _direction(self, name: str, weight: Tensor, given: Gradient, has_terms: bool) -> Tensor:
        settings, clients = self._settings, len(weight)
        if isinstance(given, tuple) and not (has_terms or settings.nesterov):
            velocity = self._velocities[name][:clients]
            return velocity.baddbmm_(given[0].mT, given[1], beta=settings.momentum)
        gradient = whole(given)
        if name in self._offsets:
            gradient = gradient + self._offsets[name][:clients]
        if pull := self._pulls.get(name):
            gradient = gradient.add(weight - self._start[name][:clients], alpha=pull)
        if settings.weight_decay:
            gradient = gradient.add(weight, alpha=settings.weight_decay)
        if not settings.momentum:
            return gradient
        velocity = self._velocities[name][:clients]
        torch.add(gradient, velocity, alpha=settings.momentum, out=velocity)
        return gradient.add(velocity, alpha=settings.momentum) if settings.nesterov else velocity


def _saved_velocities(jobs: Sequence[Job], name: str, like: Tensor) -> Tensor | None:
    """The momentum that clients kept for a weight, with zeros for those that have none."""
    saved = [job.download.state.get("optimizer", {}).get(name, {}) for job in jobs]
    found = [state.get("momentum_buffer") for state in saved]
    if all(velocity is None for velocity in found):
        return None
    zero = torch.zeros_like(like, device="cpu")
    return torch.stack([zero if each is None else each for each in found]).to(like.device)
