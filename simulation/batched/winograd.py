"""Convolutions of 3x3 with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Tiles of 6x6 inputs, and the filters, become their values at 36 points. There the convolution is one
product over the channels for each point, from which a tile of 4x4 outputs is interpolated.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TILE = 4
_SPAN = TILE + 2
# With infinity. Points far from 1 in size would lose more digits.
_POINTS = (0, 1, -1, 0.5, -2)


def suits(layer: nn.Module, sides: Sequence[int]) -> bool:
    """With fewer channels, the transforms cost more than they save."""
    return (
        isinstance(layer, nn.Conv2d)
        and (layer.kernel_size, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
        and layer.padding in ((1, 1), "same")
        and layer.groups == 1
        and min(layer.in_channels, layer.out_channels) >= 64
        and not any(side % TILE for side in sides)
    )


def pays(images: Tensor, weight: Tensor) -> bool:
    """Transforming the filters must serve enough tiles."""
    tiles = images[:, 0].numel() // TILE**2
    return images.is_cpu and 2 * tiles >= max(weight.shape[1:3])


def convolve(images: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """The images' channels are those of all clients, and the weights have an axis of clients."""
    by_client = zip(images.movedim(1, -1).chunk(len(weights), -1), weights, strict=True)
    found = [_Convolution.apply(own, weight) for own, weight in by_client]
    outputs: Tensor = torch.cat(found, -1) if len(found) > 1 else found[0]
    return (outputs if biases is None else outputs + biases).movedim(-1, 1)


@cache
def _transforms(dtype: torch.dtype) -> list[Tensor]:
    """To the points from inputs, filters and outputs, for both axes of a tile at once."""

    def at_points(terms: int) -> Tensor:
        powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])

    of_inputs = torch.linalg.inv(at_points(_SPAN)).T.contiguous()
    return [torch.kron(each, each).to(dtype) for each in (of_inputs, at_points(3), at_points(TILE))]


class _Convolution(torch.autograd.Function):
    """Of one client's images, with channels last, a padding of 1, and sides of whole tiles."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        of_inputs, of_filters, of_outputs = _transforms(images.dtype)
        (count, height, width, channels), filters = images.shape, len(weight)
        tiles = _tiles(functional.pad(images, (0, 0, 1, 1, 1, 1)), _SPAN)
        inputs = (of_inputs @ tiles.reshape(_SPAN**2, -1)).view(_SPAN**2, -1, channels)
        weights = (of_filters @ weight.reshape(-1, 9).T).view(-1, filters, channels)
        context.save_for_backward(inputs, weights)
        outputs = images.new_empty(count, height, width, filters)
        places = _tiles(outputs, TILE)
        places.copy_((of_outputs.T @ (inputs @ weights.mT).flatten(1)).view_as(places))
        return outputs

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor, Tensor | None]:
        of_inputs, of_filters, of_outputs = _transforms(errors.dtype)
        inputs, weights = context.saved_tensors
        (count, height, width, filters), channels = errors.shape, inputs.shape[2]
        at_points = of_outputs @ _tiles(errors, TILE).reshape(TILE**2, -1)
        at_points = at_points.view(_SPAN**2, -1, filters)
        by_weight = None
        if context.needs_input_grad[1]:
            by_weight = (at_points.mT @ inputs).flatten(1).T @ of_filters
            by_weight = by_weight.view(filters, channels, 3, 3)
        padded = errors.new_zeros(count, height + 2, width + 2, channels)
        places = _tiles(padded, _SPAN)
        by_tiles = (of_inputs.T @ (at_points @ weights).flatten(1)).view_as(places)
        # Tiles overlap, but these four parts of them do not.
        for rows in (slice(TILE), slice(TILE, None)):
            for columns in (slice(TILE), slice(TILE, None)):
                places[rows, columns].add_(by_tiles[rows, columns])
        return padded[:, 1:-1, 1:-1], by_weight


def _tiles(images: Tensor, size: int) -> Tensor:
    """A view by row and column within a tile, and then by example, tile and channel."""
    return images.unfold(1, size, TILE).unfold(2, size, TILE).movedim((-2, -1), (0, 1))
