"""Labelled examples in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from umbel.common.data.stream import Inputs
from umbel.common.errors import InputError

Batch = tuple[Tensor, Tensor]
# The means and the standard deviations to take out: one of each, or one for each channel.
Moments = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Examples:
    """Inputs and labels. Pixels stay bytes, a quarter of the size, until a batch needs them."""

    inputs: Inputs
    labels: Tensor
    # None for inputs that are used as they are.
    moments: Moments | None = None

    @classmethod
    def of_dataset(cls, dataset: Any) -> Self:
        """Read a torch Dataset, or any sequence, of (input, class index) pairs."""
        pairs = [dataset[row] for row in range(len(dataset))]
        try:
            inputs = torch.stack([torch.as_tensor(value) for value, _ in pairs])
            labels = torch.stack([torch.as_tensor(label).reshape(()) for _, label in pairs])
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"a data set must hold (input, class index) pairs: {error}") from None
        if (labels != labels.long()).any() or (labels < 0).any():
            raise InputError("a data set's labels must be class indices, counted from 0")
        if len(rows := (~inputs.isfinite()).reshape(len(inputs), -1).any(1).nonzero()):
            raise InputError(f"row {int(rows[0])} of a data set holds NaN or infinity")
        return cls(inputs, labels.long())

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.inputs.index_select(0, torch.arange(min(len(self), 1))).shape[1:])

    @property
    def nbytes(self) -> int:
        return self.inputs.nbytes + self.labels.nbytes

    def subset(self, rows: Tensor) -> Self:
        return replace(self, inputs=self.inputs[rows], labels=self.labels[rows])

    def to(self, device: torch.device) -> Self:
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))

    def batch(self, rows: Tensor, device: torch.device, dtype: torch.dtype) -> Batch:
        """Some rows, ready for a model whose weights have this type and device."""
        inputs = self.inputs.index_select(0, rows).to(device, non_blocking=True)
        labels = self.labels.index_select(0, rows).to(device, non_blocking=True)
        if self.moments is not None:
            inputs = inputs.float()
            channels = inputs.unbind(1) if len(self.moments[0]) > 1 else [inputs]
            for channel, mean, deviation in zip(channels, *self.moments, strict=True):
                channel.sub_(mean).div_(deviation)
        return inputs.to(dtype) if inputs.is_floating_point() else inputs, labels
