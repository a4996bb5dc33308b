"""Models that read their input as one flat vector."""

import math
from collections.abc import Sequence

from torch import nn

from umbel.common.models.layers import dense_layers, sequence


def logistic(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    return mlp(input_shape, num_classes, hidden=[])


def mlp(input_shape: Sequence[int], num_classes: int, hidden: Sequence[int]) -> nn.Module:
    widths = [math.prod(input_shape), *hidden, num_classes]
    return sequence({"flatten": nn.Flatten(), **dense_layers(widths, first_relu=1)})
