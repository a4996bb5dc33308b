"""Convolutions of 3x3 with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Tiles of 6x6 inputs, and the filters, become their values at 36 points. There the convolution is one
product over the channels for each point, from which a tile of 4x4 outputs is interpolated.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TILE = 4
_SPAN = TILE + 2
# With infinity. Points far from 1 in size would lose more digits.
_POINTS = (0, 1, -1, 0.5, -2)
# Not a power of two, as rows that far apart would compete for the same places in the cache.
_BLOCK_VALUES = 360_000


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
    return images.is_cpu and 16 * tiles >= max(weight.shape[1:3])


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
        filters, channels = weight.shape[:2]
        weights = (of_filters @ weight.reshape(-1, 9).T).view(-1, filters, channels)
        outputs, saved = images.new_empty(*images.shape[:3], filters), []
        for given, found in _in_blocks(images, outputs):
            tiles = _tiles(functional.pad(given, (0, 0, 1, 1, 1, 1)), _SPAN).reshape(_SPAN**2, -1)
            saved.append(inputs := (of_inputs @ tiles).view(_SPAN**2, -1, channels))
            places = _tiles(found, TILE)
            places.copy_((of_outputs.T @ (inputs @ weights.mT).flatten(1)).view_as(places))
        context.save_for_backward(weights, *saved)
        return outputs

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor, Tensor | None]:
        of_inputs, of_filters, of_outputs = _transforms(errors.dtype)
        weights, *saved = context.saved_tensors
        (_, filters, channels), by_weights = weights.shape, torch.empty_like(weights)
        by_images = errors.new_empty(*errors.shape[:3], channels)
        for number, (found, given) in enumerate(_in_blocks(by_images, errors)):
            at_points = of_outputs @ _tiles(given, TILE).reshape(TILE**2, -1)
            at_points = at_points.view(_SPAN**2, -1, filters)
            if context.needs_input_grad[1]:
                by_weights.baddbmm_(at_points.mT, saved[number], beta=min(number, 1))
            found.copy_(_overlaid(of_inputs.T @ (at_points @ weights).flatten(1), found))
        if not context.needs_input_grad[1]:
            return by_images, None
        return by_images, (of_filters.T @ by_weights.flatten(1)).T.reshape(filters, channels, 3, 3)


def _in_blocks(inputs: Tensor, outputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few examples at a time, so that their transforms stay in the cache."""
    count = min(max(round(inputs.numel() / _BLOCK_VALUES), 1), len(inputs))
    return zip(inputs.tensor_split(count), outputs.tensor_split(count), strict=True)


def _overlaid(tiles: Tensor, like: Tensor) -> Tensor:
    """The sum of input tiles where they lie in the images."""
    count, height, width, channels = like.shape
    places = _tiles(padded := like.new_zeros(count, height + 2, width + 2, channels), _SPAN)
    # Tiles overlap, but these four parts of them do not.
    for part in product((slice(TILE), slice(TILE, None)), repeat=2):
        places[part].add_(tiles.view_as(places)[part])
    return padded[:, 1:-1, 1:-1]


def _tiles(images: Tensor, size: int) -> Tensor:
    """A view by row and column within a tile, and then by example, tile and channel."""
    return images.unfold(1, size, TILE).unfold(2, size, TILE).movedim((-2, -1), (0, 1))
