"""The stacked form of a model."""

from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor, fx

from umbel.simulation.batched.dense_head import HeadLayer
from umbel.simulation.batched.stacked_layers import Operation, Pass


@dataclass(frozen=True)
class Program:
    # Each operation before the head, and which earlier results it takes. Result 0 is the input.
    trunk: list[tuple[Operation, list[int]]]
    head: list[HeadLayer]
    # The weights that the forward pass uses. Others get no gradient, and so no weight decay.
    used: set[str]
    # Those whose gradient autograd works out: all but the head's, and linear layers' matrices.
    leaves: list[str]
    # The matrix of a linear layer that reads the data itself, if there is one.
    input_weight: str | None
    convolution_work: int
    # The input and the nodes before the head, with the shape that each gave for a sample.
    trunk_shapes: dict[fx.Node, Size]

    def features(self, state: Pass, inputs: Tensor) -> Tensor:
        results: list[Any] = [inputs]
        for operation, sources in self.trunk:
            results.append(operation(state, *(results[source] for source in sources)))
        features: Tensor = results[-1]
        return features
