"""The outputs of many weighted means of a round's models, without loading each in turn.

A first layer is linear in its weights, so a coalition's output there is the same mean of its
members' outputs, which are computed once. The rest goes in pieces that fit the processor's cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from umbel.analysis.model_stages import Stages
from umbel.common.arrays import Tensors
from umbel.common.examples import Examples
from umbel.common.layout import Snapshot
from umbel.common.randomness import seeded_torch
from umbel.server.aggregation import Mean, Update

# In values: all coalitions' weights, the first outputs that are kept, and those of one piece.
_MOST_WEIGHTS, _MOST_KEPT, _PIECE = 2**25, 2**26, 2**18


class CoalitionModels:
    def __init__(
        self,
        stages: Stages,
        models: Sequence[Snapshot],
        sizes: Sequence[int],
        examples: Examples,
        batch_size: int,
    ) -> None:
        """`sizes` are the models' weights in a mean."""
        self.clients, self._stages, self._examples = len(models), stages, examples
        self._sizes, self._buffers = sizes, [model.buffers for model in models]
        self._weights = torch.stack([model.weights for model in models]).to(stages.device)
        self._kept: dict[int, Tensor] = {}
        self._rows, self._block, self._keeps = batch_size, 1, False
        if stages.first_width:
            piece = _PIECE * (1 if stages.device.type == "cpu" else 64)
            self._rows = min(batch_size, max(piece // stages.first_width, 16))
            self._block = max(piece // (self._rows * stages.first_width), 1)
            self._keeps = self.clients * len(examples) * stages.first_width <= _MOST_KEPT

    @torch.no_grad()
    def outputs(
        self, coalitions: list[int], needed: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Pieces: some of the coalitions, some rows, and outputs of shape (coalition, row, ...).

        Rows that no coalition of a piece has `needed` are left out.
        """
        at_once = max(_MOST_WEIGHTS // self._weights.shape[1], 1)
        for offset in range(0, len(coalitions), at_once):
            shares, tensors = self._means(coalitions[offset : offset + at_once])
            blocks = [
                (slice(offset + first, offset + first + len(own)), own, self._cut(tensors, first))
                for first in range(0, len(shares), self._block)
                for own in [shares[first : first + self._block]]
            ]
            for rows in torch.arange(len(self._examples)).split(self._rows):
                begun = self._begin(rows)
                for block, own_shares, own_tensors in blocks:
                    places = None
                    if needed is not None:
                        wanted = needed[block, int(rows[0]) : int(rows[-1]) + 1].any(0)
                        if not len(places := wanted.nonzero()[:, 0]):
                            continue
                    outputs = self._stages.finish(begun, own_shares, own_tensors, places)
                    yield block, rows if places is None else rows[places], outputs

    def _means(self, coalitions: list[int]) -> tuple[Tensor, Tensors]:
        """Each member's share, and every entry with a first axis of coalitions."""
        sizes = [[size * (c >> n & 1) for n, size in enumerate(self._sizes)] for c in coalitions]
        table = torch.tensor(sizes, dtype=torch.float64)
        shares = (table / table.sum(1, keepdim=True)).to(self._weights)
        tensors = self._stages.layout.views(shares @ self._weights)
        if self._buffers[0]:
            means = [self._mean_buffers(own) for own in sizes]
            tensors |= {name: torch.stack([mean[name] for mean in means]) for name in means[0]}
        return shares, self._stages.prepared(tensors)

    def _mean_buffers(self, sizes: list[int]) -> Tensors:
        mean = Mean(by_examples=True)
        for buffers, size in zip(self._buffers, sizes, strict=True):
            if size:
                mean.add(Update(torch.empty(0), buffers, size))
        return mean.result()[1]

    def _cut(self, tensors: Tensors, first: int) -> Tensors:
        return {name: stack[first : first + self._block] for name, stack in tensors.items()}

    def _begin(self, rows: Tensor) -> Tensor:
        if (begun := self._kept.get(first := int(rows[0]))) is None:
            # The user's data set may have a random transform, which all coalitions must share.
            with seeded_torch(first):
                inputs, _ = self._examples.batch(rows, self._stages.device, self._stages.dtype)
            begun = self._stages.begin(inputs, self._weights)
            if self._keeps:
                self._kept[first] = begun
        return begun
