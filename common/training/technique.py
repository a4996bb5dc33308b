"""The places at which a way of learning can act on one job."""

from torch import Tensor

from umbel.common.arrays import Tensors
from umbel.common.storage import Tree
from umbel.common.training.gradients import GradientRule, Objective


class Technique:
    """By itself, plain supervised training."""

    def objective(self, supervised: Objective) -> Objective:
        return supervised

    def rule(self, plain: GradientRule, weights: Tensors) -> GradientRule:
        return plain

    def after_epoch(self, number: int) -> None:
        """`number` counts from 1."""

    def metrics(self) -> dict[str, Tensor | float]:
        return {}

    def state(self) -> Tree:
        """What the client remembers for its next job."""
        return {}
