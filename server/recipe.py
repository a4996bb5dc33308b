"""The part of an experiment that the server's rounds depend on."""

from dataclasses import dataclass
from typing import Self

from umbel.common import schema
from umbel.common.compression_schema import Compression, Pruning


@dataclass(frozen=True)
class Recipe:
    strategy: schema.Strategy
    compression: Compression
    pruning: Pruning
    seed: int
    rounds: int
    clients: int

    @classmethod
    def of(cls, experiment: schema.Experiment) -> Self:
        return cls(
            experiment.strategy,
            experiment.compression,
            experiment.pruning,
            experiment.seed,
            experiment.rounds,
            experiment.partition.clients,
        )

    @property
    def is_packed(self) -> bool:
        """Whether models travel in Umbel's own form, not as Flower's plain arrays."""
        return self.compression.is_on or self.pruning.has_masks
