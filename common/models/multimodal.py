"""A branch and a head for each modality, and a head on all branches together."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from umbel.common.errors import InputError, suggest
from umbel.common.models.layers import dense_layers, sequence


class Multimodal(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        hidden: Sequence[int],
        modalities: Mapping[str, Sequence[int]] | None = None,
        use: Sequence[str] | None = None,
    ) -> None:
        """`modalities` holds the places of each one's inputs. `use` picks some of them."""
        super().__init__()
        if not modalities:
            raise InputError("model.name: multimodal needs data.modalities")
        if unknown := [name for name in use or () if name not in modalities]:
            raise InputError(
                f"model.use: no modality '{unknown[0]}'; {suggest(unknown[0], modalities)}"
            )
        used = [places for name, places in modalities.items() if not use or name in use]
        self._sizes = [len(places) for places in used]
        self._order: Tensor
        self.register_buffer("_order", torch.tensor([p for places in used for p in places]), False)
        self.branches = nn.ModuleList(
            sequence(dense_layers([size, *hidden], first_relu=1) | {"last_relu": nn.ReLU()})
            for size in self._sizes
        )
        self.own_heads = nn.ModuleList(nn.Linear(hidden[-1], num_classes) for _ in used)
        self.fused = nn.Linear(hidden[-1] * len(used), num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.fused(torch.cat(self._features(inputs), dim=1))
        return logits

    def heads(self, inputs: Tensor) -> list[Tensor]:
        features = self._features(inputs)
        own = [head(part) for head, part in zip(self.own_heads, features, strict=True)]
        return [*own, self.fused(torch.cat(features, dim=1))]

    def _features(self, inputs: Tensor) -> list[Tensor]:
        parts = inputs.flatten(1).index_select(1, self._order).split(self._sizes, dim=1)
        return [branch(part) for branch, part in zip(self.branches, parts, strict=True)]
