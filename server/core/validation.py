"""Checking what a client sent, before any of it touches the model."""

import math
from dataclasses import dataclass

import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from torch import Tensor

from umbel.common.errors import NonFiniteError, PayloadError
from umbel.common.protocol import jobs
from umbel.common.protocol.arrays import tensor_of
from umbel.common.protocol.flower_internals import read_once
from umbel.common.tensors.layout import Layout, Snapshot, all_finite, check_entries, check_names
from umbel.common.tensors.raw import Tensors


@dataclass(frozen=True)
class ClientMetrics:
    examples: int
    metrics: dict[str, float]
    lists: dict[str, list[float]]
    # Of a score that was checked against the run's task: those lists, in their shapes.
    tally: Tensors | None = None


def read_metrics(record: MetricRecord) -> ClientMetrics:
    examples = jobs.number(record, jobs.EXAMPLES)
    if not 0 <= examples < 2**40 or examples != int(examples):
        raise PayloadError(f"it claims {examples} examples")
    metrics = {
        name: float(value)
        for name, value in record.items()
        if name != jobs.EXAMPLES and not isinstance(value, list)
    }
    lists = {
        name: [float(number) for number in value]
        for name, value in record.items()
        if isinstance(value, list) and all(map(math.isfinite, value))
    }
    return ClientMetrics(int(examples), metrics, lists)


def check_loss(report: ClientMetrics) -> None:
    if not math.isfinite(loss := report.metrics.get(jobs.TRAIN_LOSS, 0.0)):
        raise NonFiniteError(f"its training loss is {loss}")


def only_record(content: RecordDict, kind: type[jobs.RecordT]) -> jobs.RecordT:
    return jobs.record(content, jobs.name_of_only(content, kind), kind)


def read_whole_model(content: RecordDict, layout: Layout, base: Snapshot) -> tuple[Tensor, Tensors]:
    """The checked change of the weights, and the buffers, from a reply that holds a state dict."""
    record = only_record(content, ArrayRecord)

    def read() -> tuple[Tensor, Tensors]:
        delta, buffers, squares = _difference(record, layout, base)
        check_values(delta, buffers, layout, base, squares)
        return delta, buffers

    return read_once(record, base, read)


def _difference(
    record: ArrayRecord, layout: Layout, base: Snapshot
) -> tuple[Tensor, Tensors, Tensor]:
    """And its sum of squares. An array at a time, as a very large reply is still in its file."""
    check_names(record, layout.travelling)
    delta, buffers = torch.empty_like(base.weights), {}
    squares = delta.new_zeros(())
    before, changes = layout.views(base.weights), layout.views(delta)
    for name, entry in layout.travelling.items():
        tensor = tensor_of(record, name)
        # NumPy code often answers float32 with float64.
        if tensor.is_floating_point() and entry.dtype.is_floating_point:
            tensor = tensor.to(entry.dtype)
        check_entries({name: tensor}, {name: entry})
        if name in changes:
            torch.sub(tensor.to(delta.dtype), before[name], out=changes[name])
            squares += (flat := changes[name].view(-1)).dot(flat)
        else:
            buffers[name] = tensor.clone()
    return delta, buffers, squares


def check_values(
    delta: Tensor, buffers: Tensors, layout: Layout, base: Snapshot, squares: Tensor | None = None
) -> None:
    # One pass finds NaN and infinity, and values that would overflow a sum or a second moment.
    if not (delta.dot(delta) if squares is None else squares).isfinite():
        for name, view in layout.views(delta).items():
            if not all_finite(view):
                raise NonFiniteError(f"'{name}' holds NaN or infinity")
        raise NonFiniteError(
            f"it changes a weight by {delta.abs().max():.1e}, which would overflow"
        )
    for name, value in buffers.items():
        if not value.is_floating_point():
            continue
        # A constant buffer, such as an attention mask, may rightly hold infinities.
        if not (value.isfinite() | (value == base.buffers[name])).all():
            raise NonFiniteError(f"'{name}' holds NaN or infinity")
        if name.endswith("running_var") and (value < 0).any():
            raise PayloadError(f"'{name}' is negative")
