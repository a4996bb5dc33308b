"""Layers applied to many clients at once. Activations are (client, example, ...), and every
parameter and buffer has a first axis of clients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from umbel.common.tensors.raw import Tensors
from umbel.simulation.batched import winograd


@dataclass
class Pass:
    """One forward pass of the clients that are still training."""

    tensors: Tensors
    # Each client's true batch size. Smaller batches are padded.
    sizes: list[int]
    generators: list[torch.Generator]
    # Outputs, without the bias, of linear layers whose product was worked out elsewhere.
    products: Tensors = field(default_factory=dict)
    # Each linear layer's input and output. Its gradient is their product, which is never stored.
    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # For DP-SGD: each layer with weights, its input and its output.
    calls: dict[str, tuple[nn.Module, Tensor, Tensor]] = field(default_factory=dict)


Operation = Callable[..., Any]


def recorded(name: str, layer: nn.Module, operation: Operation) -> Operation:
    def apply(state: Pass, inputs: Tensor) -> Tensor:
        outputs: Tensor = operation(state, inputs).requires_grad_()
        state.calls[name] = layer, inputs, outputs
        return outputs

    return apply


def embedding(name: str, layer: nn.Embedding) -> Operation:
    def apply(state: Pass, inputs: Tensor) -> Tensor:
        places = inputs.reshape(len(inputs), -1, 1).long()
        found = state.tensors[f"{name}.weight"].gather(
            1, places.expand(-1, -1, layer.embedding_dim)
        )
        if layer.padding_idx is not None:
            found = found.where(places != layer.padding_idx, found.detach())
        return found.view(*inputs.shape, -1)

    return apply


def linear(name: str) -> Operation:
    def apply(state: Pass, inputs: Tensor) -> Tensor:
        rows, bias = inputs.flatten(1, -2), state.tensors.get(f"{name}.bias")
        outputs = state.products.get(weight := f"{name}.weight")
        if outputs is None:
            outputs = torch.bmm(rows, state.tensors[weight].mT)
        state.factors[weight] = rows, outputs.requires_grad_()
        outputs = outputs if bias is None else outputs + bias[:, None]
        return outputs if inputs.ndim == 3 else outputs.unflatten(1, inputs.shape[1:-1])

    return apply


def channelwise(function: Callable[[Pass, Tensor], Tensor]) -> Operation:
    """Treat the clients as further channels of one batch, channels last, as CPUs prefer."""

    def apply(state: Pass, inputs: Tensor) -> Tensor:
        merged = inputs.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)
        return torch.unflatten(function(state, merged), 1, (len(inputs), -1)).transpose(0, 1)

    return apply


def convolution(name: str, layer: nn.Conv1d | nn.Conv2d) -> Operation:
    convolve = functional.conv2d if isinstance(layer, nn.Conv2d) else functional.conv1d

    def grouped(state: Pass, inputs: Tensor) -> Tensor:
        weight, bias = _joined(state, name, "weight", "bias")
        assert weight is not None
        stack = state.tensors[f"{name}.weight"]
        if winograd.suits(layer, inputs.shape[2:]) and winograd.pays(inputs, stack):
            return winograd.convolve(inputs, stack, bias)
        groups = layer.groups * len(state.sizes)
        return convolve(inputs, weight, bias, layer.stride, layer.padding, layer.dilation, groups)

    return channelwise(grouped)


def group_norm(name: str, layer: nn.GroupNorm) -> Operation:
    def grouped(state: Pass, inputs: Tensor) -> Tensor:
        weight, bias = _joined(state, name, "weight", "bias")
        groups = layer.num_groups * len(state.sizes)
        return functional.group_norm(inputs, groups, weight, bias, layer.eps)

    return channelwise(grouped)


def batch_norm(name: str, layer: nn.BatchNorm1d | nn.BatchNorm2d) -> Operation:
    keys = ("running_mean", "running_var", "weight", "bias")

    def normalise(inputs: Tensor, tensors: list[Tensor | None]) -> Tensor:
        mean, variance, weight, bias = tensors
        momentum = layer.momentum or 0.0
        return functional.batch_norm(
            inputs, mean, variance, weight, bias, True, momentum, layer.eps
        )

    together = channelwise(lambda state, inputs: normalise(inputs, _joined(state, name, *keys)))

    def apply(state: Pass, inputs: Tensor) -> Any:
        if layer.track_running_stats:
            state.tensors[f"{name}.num_batches_tracked"].add_(1)
        if min(state.sizes) == inputs.shape[1]:
            return together(state, inputs)
        # Padding must not enter the statistics.
        outputs, stacks = [], [state.tensors.get(f"{name}.{key}") for key in keys]
        for client, (batch, size) in enumerate(zip(inputs, state.sizes, strict=True)):
            # `.data`: autograd would take the next client's update for a change of these rows.
            own = [
                s if s is None else s[client] if s.requires_grad else s[client].data for s in stacks
            ]
            outputs.append(torch.cat([normalise(batch[:size], own), batch[size:]]))
        return torch.stack(outputs)

    return apply


def layer_norm(name: str, layer: nn.LayerNorm) -> Operation:
    def apply(state: Pass, inputs: Tensor) -> Tensor:
        shape = layer.normalized_shape
        outputs = functional.layer_norm(inputs, shape, eps=layer.eps)
        spread = (len(inputs), *[1] * (inputs.ndim - 1 - len(shape)), *shape)
        for key, combine in (("weight", torch.mul), ("bias", torch.add)):
            if (parameter := state.tensors.get(f"{name}.{key}")) is not None:
                outputs = combine(outputs, parameter.view(spread))
        return outputs

    return apply


def dropout(rate: float, whole_channels: bool) -> Operation:
    """Draws what torch's own layer draws on the CPU, from each client's own generator."""

    def apply(state: Pass, inputs: Tensor) -> Tensor:
        if rate in (0, 1):
            return inputs * (1 - rate)
        shape = (*inputs.shape[:3], 1, 1) if whole_channels else inputs.shape
        keep = inputs.new_zeros(shape)
        for draws, size, generator in zip(keep, state.sizes, state.generators, strict=True):
            draws[:size].bernoulli_(1 - rate, generator=generator)
        return inputs * keep.div_(1 - rate)

    return apply


def reshape(shape: torch.Size) -> Operation:
    return lambda state, inputs: inputs.reshape(*inputs.shape[:2], *shape)


def _joined(state: Pass, name: str, *keys: str) -> list[Tensor | None]:
    stacks = (state.tensors.get(f"{name}.{key}") for key in keys)
    return [None if stack is None else stack.flatten(0, 1) for stack in stacks]
