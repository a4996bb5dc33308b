"""One number or several for each example, by the squared error of their standardised values."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from umbel.common.config import Trait
from umbel.common.config.data import Data
from umbel.common.config.rules import Declared
from umbel.common.errors import InputError, listing, one_line
from umbel.common.tasks import curves
from umbel.common.tasks.column import Column, Indices
from umbel.common.tasks.labels import LabelReport, Labels, LabelSource
from umbel.common.tasks.output_range import UNBOUNDED, outside
from umbel.common.tasks.scales import warn_of_scales
from umbel.common.tasks.single_label import (
    SingleLabel,
    agree_on_target,
    encode_labels,
    moments_of,
    report_labels,
)
from umbel.common.tasks.target import Kind, Target
from umbel.common.tasks.task import CompiledLoss, Task
from umbel.common.tensors.raw import Tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantities(Labels):
    """With one column, they are reported and agreed as a single label is."""

    columns: dict[str, Column]

    @classmethod
    def read(cls, source: LabelSource, kind: Kind, settings: Data) -> Self:
        columns = source.label_columns()
        first, *others = columns.values()
        lacks_one = np.isnan([column.values for column in others]).reshape(-1, len(source)).any(0)
        keys = Column(np.where(lacks_one, np.nan, first.values), first.names)
        return cls(source, kind, settings, keys, columns)

    def report(self, rows: Indices) -> LabelReport:
        reports = {
            name: report_labels(column, rows, self.kind, self.settings, self.source.place)
            for name, column in self.columns.items()
        }
        first, *others = reports.values()
        return LabelReport(examples=len(rows), columns=reports) if others else first

    def encode(self, target: Target, input_shape: tuple[int, ...]) -> Tensor:
        place, scales = self.source.place, list(zip(*_scales(target), strict=True))
        if len(self.columns) != len(scales):
            raise InputError(f"{place(0)} has {len(self.columns)} targets, not {len(scales)}")
        encoded = [
            encode_labels(column, Target(mean=mean, deviation=deviation), place)
            for column, (mean, deviation) in zip(self.columns.values(), scales, strict=True)
        ]
        return torch.stack(encoded, 1) if target.names else encoded[0]

    @classmethod
    def agree(cls, reports: Mapping[str, LabelReport], kind: Kind, settings: Data) -> Target:
        told = {site: report.columns or {} for site, report in reports.items()}
        first, names = next((site, list(columns)) for site, columns in told.items())
        if odd := [site for site, columns in told.items() if list(columns) != names]:
            raise InputError(f"{odd[0]} has other targets than {first}")
        if not names:
            return SingleLabel.agree(reports, kind, settings)
        if settings.label_mean is not None or settings.label_deviation is not None:
            return _several(names, *settings.label_scales)
        by_name = {name: {site: told[site][name] for site in told} for name in names}
        warn_of_scales({f"'{one_line(name)}'": moments_of(own) for name, own in by_name.items()})
        each = [agree_on_target(own, kind, settings) for own in by_name.values()]
        return _several(names, [one.mean for one in each], [one.deviation for one in each])

    @classmethod
    def declared(cls, settings: Data) -> Target:
        means, deviations = settings.label_scales
        if len(means) == 1:
            return SingleLabel.declared(settings)
        names = settings.label_columns
        return _several(names if names[1:] else [*map(str, range(len(means)))], means, deviations)

    @classmethod
    def describe(cls, target: Target, settings: Data) -> str:
        if names := target.names:
            return f"There are {len(names)} regression targets: {listing(map(one_line, names))}"
        return SingleLabel.describe(target, settings)


class Regression(Task):
    reads, labels_move = Quantities, False

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.reshape(labels.shape) - labels).square().reshape(len(labels), -1).mean(1)

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        if isinstance(outputs, Mapping):
            return super().loss(outputs, labels)
        # Outputs of shape (n, 1) would broadcast against the labels, and teach only their mean.
        loss = self.own_loss or functional.mse_loss
        return loss(outputs.reshape(labels.shape), labels.to(outputs.dtype))

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensors:
        truth = self.truth(labels)
        errors = self.truth(outputs) - truth
        terms = torch.stack([torch.ones_like(truth), truth, truth.square(), errors.square()], 2)
        return {"sums": terms.sum(0)}

    def figures(self, tally: Tensors) -> dict[str, float]:
        return curves.mean_figures(self.figures_by_output(tally))

    def figures_by_output(self, tally: Tensors) -> dict[str, curves.Floats]:
        count, total, squares, errors = tally["sums"].numpy().T
        spread = squares - total * total / count
        r2 = 1 - curves.ratio(errors, spread * (spread > 1e-14 * squares))
        return {"rmse": np.sqrt(errors / count), "r2": r2}

    def predicted(self, outputs: Tensor) -> Tensor:
        return self.truth(outputs)

    def truth(self, labels: Tensor) -> Tensor:
        """In their own units, with a column for each target."""
        means, deviations = torch.tensor(_scales(self.target), dtype=torch.float64)
        return labels.cpu().double().reshape(-1, len(means)).mul(deviations).add(means)

    def strata(self, labels: Tensor) -> Tensor:
        return labels.reshape(len(labels), -1)[:, 0]

    @property
    def goal(self) -> str:
        return f"predict {self.target.outputs} numbers" if self.target.names else "predict a number"

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.target.outputs,) if self.target.names else ()

    @property
    def has_stacked_loss(self) -> bool:
        return not self.target.names

    @property
    def compiled_loss(self) -> CompiledLoss | None:
        return CompiledLoss.SQUARED_ERROR if self.has_stacked_loss else None

    @classmethod
    def traits(cls) -> Declared:
        return Declared("data.task", rules_out=[Trait.CLASSES.because("the label is a quantity")])

    def fits(self, outputs: Tensor, count: int) -> bool:
        return outputs.numel() == count * self.target.outputs

    def check_reach(self, labels: Tensor, kind: Kind, is_resumed: bool) -> None:
        """A last ReLU or sigmoid is meant for the labels in their own units."""
        if (bounds := self.ranges.evaluation) == UNBOUNDED:
            return
        keys, (means, deviations) = self.experiment.data, _scales(self.target)
        is_given = keys.declared or keys.label_mean is not None or keys.label_deviation is not None
        fault = f"its outputs are {bounds}, as after a last ReLU, sigmoid or tanh"
        if is_given or kind == "code":
            if count := int(outside(labels, bounds).sum()):
                log.warning("The model cannot reach %d labels: %s; remove that layer", count, fault)
            return
        message = f"{fault}, so they cannot reach the standardised labels; remove that layer"
        # Sites may hold all the labels, and then only their mean is known.
        units = torch.cat([self.truth(labels), torch.tensor([means])])
        if not outside(units.round(decimals=4), bounds).any():
            scale = max(map(math.hypot, means, deviations)) if math.isinf(bounds.high) else 1
            message += (
                ', or set data.task = "regression", data.label_mean = 0 and '
                f"data.label_deviation = {float(f'{scale:.2g}'):g}"
            )
        if not is_resumed:
            raise InputError(f"model: {message}")
        log.warning("The model does not fit: %s, in a new run", message)

    def is_possible(self, tally: Tensors, rows: int) -> bool:
        count, total, squares, errors = tally["sums"].T
        has_spread = total * total <= rows * squares * (1 + 1e-5)
        return bool(((count == rows) & has_spread & (errors >= 0)).all())

    def stacked_loss(
        self, outputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        errors = outputs - labels.to(outputs.dtype)
        return errors.square() * shares, 2 * errors * shares


def _scales(target: Target) -> tuple[list[float], list[float]]:
    return target.means or [target.mean], target.deviations or [target.deviation]


def _several(names: list[str], means: Sequence[float], deviations: Sequence[float]) -> Target:
    if len(means) not in (1, len(names)):
        raise InputError(f"data.label_mean: give one value, or one for each of {listing(names)}")
    repeats = len(names) // len(means)
    return Target(names=names, means=[*means] * repeats, deviations=[*deviations] * repeats)
