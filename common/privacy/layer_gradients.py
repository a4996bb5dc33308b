"""Each example's gradient of a layer, from the layer's inputs and the gradients of its outputs.

Clipping needs only each gradient's norm and their weighted sum. For linear, convolution and
embedding layers both follow without the gradients themselves (Li et al., 2022; Bu et al., 2023).
All tensors here have a first axis of examples.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.windows import sliding_windows

_Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_CONVOLVES = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


class Rows(NamedTuple):
    """The gradients themselves, flattened."""

    values: Tensor

    def squares(self) -> Tensor:
        return _squares(self.values)

    def summed(self, factors: Tensor) -> Tensor:
        """`factors` is by client and example, and the result by client and weight."""
        return (factors[:, None] @ _by_client(_finite(self.values), factors))[:, 0]

    def rows(self) -> Tensor:
        return self.values


class Products(NamedTuple):
    """Each gradient is the sum, over positions, of an output's gradient times its input."""

    gradients: Tensor
    inputs: Tensor
    # Of a convolution, whose patches have these last, where its weight has them first.
    channels: int = 1

    def squares(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            return _squares(self.inputs) * _squares(self.gradients)
        return _sum_or_more((self.inputs @ self.inputs.mT).mul_(self.gradients @ self.gradients.mT))

    def summed(self, factors: Tensor) -> Tensor:
        scaled, inputs = (
            _by_client(tensor, factors).flatten(1, 2)
            for tensor in (_scaled(self.gradients, factors), _finite(self.inputs))
        )
        return Products(scaled, inputs, self.channels).rows()

    def rows(self) -> Tensor:
        return torch.unflatten(self.gradients.mT @ self.inputs, 2, (-1, self.channels)).mT.flatten(
            1
        )


class Lookups(NamedTuple):
    """Each position adds its gradient to one row of a table."""

    gradients: Tensor
    indices: Tensor
    length: int

    def squares(self) -> Tensor:
        same = self.indices[:, :, None] == self.indices[:, None]
        return _sum_or_more((self.gradients @ self.gradients.mT).mul_(same))

    def summed(self, factors: Tensor) -> Tensor:
        scaled = _by_client(_scaled(self.gradients, factors), factors).flatten(1, 2)
        return Lookups(scaled, self.indices.reshape(len(factors), -1), self.length).rows()

    def rows(self) -> Tensor:
        count, _, width = self.gradients.shape
        table = self.gradients.new_zeros(count, self.length, width)
        places = self.indices[:, :, None].expand_as(self.gradients)
        return table.scatter_add_(1, places, self.gradients).flatten(1)


ByExample = Rows | Products | Lookups


@torch.no_grad()
def of_layer(layer: nn.Module, inputs: Tensor, gradients: Tensor) -> dict[str, ByExample]:
    """For the layer's own weights that train, from one call of it."""
    weights = {n: w for n, w in layer.named_parameters(recurse=False) if w.requires_grad}
    forward, count, found = type(layer).forward, len(inputs), dict[str, ByExample]()
    if isinstance(layer, nn.Embedding) and forward is nn.Embedding.forward:
        indices = inputs.reshape(count, -1).long()
        gradients = _wide(gradients).reshape(*indices.shape, -1)
        if layer.padding_idx is not None:
            gradients = gradients * (indices != layer.padding_idx)[:, :, None]
        return {"weight": Lookups(gradients, indices, layer.num_embeddings)}
    if forward is nn.Linear.forward:
        gradients = _wide(gradients).reshape(count, -1, gradients.shape[-1])
        found["weight"] = Products(gradients, _wide(inputs).reshape(count, -1, inputs.shape[-1]))
    elif isinstance(layer, _Convolution) and forward in _CONVOLVES:
        gradients = _wide(gradients).flatten(2).mT
        found["weight"] = _of_convolution(layer, _wide(inputs), gradients)
    else:
        return _by_vmap(layer, weights, inputs, gradients)
    found["bias"] = Rows(gradients.sum(1))
    return {name: found[name] for name in weights}


def combined(calls: Sequence[ByExample]) -> ByExample:
    """One weight's gradients from all its uses, in the form that takes the least memory."""
    first = calls[0]
    products = [call for call in calls if isinstance(call, Products)]
    if len(products) == len(calls) > 1:
        gradients, inputs, channels = zip(*products, strict=True)
        first = Products(torch.cat(gradients, 1), torch.cat(inputs, 1), channels[0])
    elif len(calls) > 1:
        return Rows(sum((call.rows() for call in calls[1:]), first.rows()))
    if isinstance(first, Products):
        (_, positions, outputs), width = first.gradients.shape, first.inputs.shape[2]
        if positions * (width + outputs) >= width * outputs:
            return Rows(first.rows())
    return first


def clipped_sums(gradients: Mapping[str, ByExample], clip: float, clients: int = 1) -> Tensors:
    """For each client, the sum of its examples' gradients, each scaled to at most this norm."""
    norms = torch.stack([each.squares() for each in gradients.values()]).sum(0).sqrt_()
    # An example with NaN or infinity counts as 0. NaN would survive the noise, and give it away.
    factors = (clip / norms).clamp_(max=1.0).nan_to_num_(0.0).view(clients, -1)
    return {name: each.summed(factors.to(each[0].dtype)) for name, each in gradients.items()}


def as_rows(gradients: Tensor) -> Rows:
    return Rows(_wide(gradients).reshape(len(gradients), -1))


def _of_convolution(layer: _Convolution, inputs: Tensor, gradients: Tensor) -> ByExample:
    """It is a linear layer on each patch of its inputs."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
    patches = sliding_windows(padded, layer.kernel_size, layer.stride, layer.dilation)
    if layer.groups == 1:
        patches = patches.movedim(1, -1).reshape(*gradients.shape[:2], -1)
        return Products(gradients, patches, layer.in_channels)
    patches = patches.movedim(1, inputs.ndim - 1).reshape(*gradients.shape[:2], layer.groups, -1)
    by_group = torch.unflatten(gradients, 2, (layer.groups, -1))
    return as_rows(torch.einsum("npgo,npgi->ngoi", by_group, patches))


def _by_vmap(
    layer: nn.Module, weights: Mapping[str, Tensor], inputs: Tensor, gradients: Tensor
) -> dict[str, ByExample]:
    """For any other layer. Those of normalisation are small."""

    def product(values: Tensors, own: Tensor, gradient: Tensor) -> Tensor:
        outputs: Tensor = torch.func.functional_call(layer, values, (own[None],))
        return (outputs[0] * gradient).sum()

    values = {name: weight.detach().to(inputs.device) for name, weight in weights.items()}
    if inputs.is_floating_point():
        inputs = inputs.to(next(iter(values.values())).dtype)
    each = torch.func.vmap(torch.func.grad(product), (None, 0, 0))
    rows = each(values, inputs.contiguous(), gradients.contiguous())
    return {name: as_rows(own) for name, own in rows.items()}


def _squares(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values.flatten(1), dim=1)
    return norms.square_()


def _sum_or_more(terms: Tensor) -> Tensor:
    """Terms may cancel, and rounding must not then let a large gradient pass for a small one."""
    total = terms.sum((1, 2)).clamp_(min=0)
    return total.add_(terms.abs_().sum((1, 2)), alpha=8 * torch.finfo(terms.dtype).eps)


def _scaled(gradients: Tensor, factors: Tensor) -> Tensor:
    return (gradients * factors.view(-1, 1, 1)).nan_to_num_(0.0, 0.0, 0.0)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def _by_client(values: Tensor, factors: Tensor) -> Tensor:
    return torch.unflatten(values, 0, factors.shape)


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
