"""Combining a round's updates, which are folded in one at a time, in the order of client ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from umbel.common.tensors.raw import Tensors

# A larger update is added at once, so that it is not in memory beside the next.
_MOST_PENDING_BYTES = 2**25


@dataclass
class Update:
    # How the weights changed, and the buffers' new values.
    delta: Tensor
    buffers: Tensors
    examples: int
    # None for the server's own, and for a secure sum.
    cid: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The named tensors that came with it, by the record of their part.
    sent: dict[str, Tensors] = field(default_factory=dict)
    # The client's own mask, if it has one, and that mask's payload if it is new.
    mask: Tensor | None = None
    new_mask: bytes | None = None
    # Multiplies its weight in a mean.
    factor: float = 1
    group: int | None = None
    # How many clients it is the mean of.
    clients: int = 1

    def weight(self, by_examples: bool) -> float:
        return (self.examples if by_examples else self.clients) * self.factor


class Aggregator(Protocol):
    def add(self, update: Update) -> None: ...

    def result(self) -> tuple[Tensor, Tensors]:
        """The combined change of the weights, and the new buffers."""


class Mean:
    """A running weighted sum (McMahan et al., 2017). Integer buffers take the largest value.

    A weight is averaged over the clients whose own masks keep it, and is unchanged if none does.
    """

    def __init__(self, by_examples: bool) -> None:
        self._by_examples = by_examples
        self._total: float = 0
        self._delta = torch.zeros(())
        # The members of a batched group share one update, which is added once.
        self._pending: tuple[Tensor, float] | None = None
        self._absent: Tensor | None = None
        self._buffers: Tensors = {}
        self._types: dict[str, torch.dtype] = {}

    def add(self, update: Update) -> None:
        if not self._total:
            self._types = {name: value.dtype for name, value in update.buffers.items()}
        weight = update.weight(self._by_examples)
        self._total += weight
        if self._pending is not None and self._pending[0] is update.delta:
            self._pending = update.delta, self._pending[1] + weight
        else:
            self._add_pending()
            self._pending = update.delta, weight
        if update.delta.nbytes > _MOST_PENDING_BYTES:
            self._add_pending()
        if update.mask is not None:
            absent = ~update.mask * weight
            self._absent = absent if self._absent is None else self._absent.add_(absent)
        for name, value in update.buffers.items():
            if value.is_floating_point():
                self._buffers[name] = self._buffers.get(name, 0) + value.double() * weight
            else:
                self._buffers[name] = torch.maximum(self._buffers.get(name, value), value)

    def _add_pending(self) -> None:
        if self._pending is not None:
            (delta, weight), self._pending = self._pending, None
            add = self._delta.add_ if self._delta.ndim else self._delta.add
            self._delta = add(delta, alpha=weight)

    def result(self) -> tuple[Tensor, Tensors]:
        self._add_pending()
        buffers = {
            name: (value / self._total).to(self._types[name])
            if value.is_floating_point()
            else value
            for name, value in self._buffers.items()
        }
        if self._absent is not None:
            return self._delta.div_((self._total - self._absent).clamp_(min=1)), buffers
        return self._delta.div_(self._total), buffers
