"""The sliding windows of a convolution or a pool."""

from collections.abc import Sequence

from torch import Tensor


def sliding_windows(
    values: Tensor, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """A view over the last axes: first by a window's position, and then by the place within it."""
    sides = zip(sizes, strides, dilations, strict=True)
    for axis, (size, stride, dilation) in enumerate(sides, values.ndim - len(sizes)):
        values = values.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return values
