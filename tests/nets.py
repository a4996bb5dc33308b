"""Models with awkward state dicts, named in experiments as "nets:..."."""

import math

import torch
from torch import nn


def normed(input_shape, num_classes):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(16, num_classes),
    )


def half_precision(input_shape, num_classes):
    return normed(input_shape, num_classes).to(torch.bfloat16)


class Awkward(nn.Module):
    """A large frozen layer, tied weights, a 0-d weight, an unused one, and odd buffers."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.frozen = nn.Linear(math.prod(input_shape), 512).requires_grad_(False)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.head = nn.Linear(8, num_classes)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("attention_mask", torch.tensor([0.0, -math.inf]))

    def forward(self, inputs):
        features = self.frozen(inputs.flatten(1))[:, :8]
        return self.head(self.second(self.first(features).relu())) * self.scale
