"""Dealing a data set's rows out to clients. Every row goes to exactly one."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.common import data_schema, schema
from umbel.common.datasets import DataSet
from umbel.common.errors import InputError
from umbel.common.randomness import stream

Indices = NDArray[np.int64]


class Shares:
    """The rows of each client, in two arrays, so that an idle client costs one integer."""

    def __init__(self, rows: Indices, owners: Indices, clients: int) -> None:
        self._rows = rows[np.argsort(owners, kind="stable")]
        self.sizes = np.bincount(owners, minlength=clients)
        self._ends = self.sizes.cumsum()

    def __getitem__(self, cid: int) -> Tensor:
        return torch.from_numpy(self._rows[self._ends[cid] - self.sizes[cid] : self._ends[cid]])


class Partition:
    """Who holds which training rows, and which test rows have each client's mix of labels."""

    def __init__(self, experiment: schema.Experiment, data: DataSet) -> None:
        self._data, self._seed = data, experiment.seed
        self._clients = experiment.partition.clients
        labels = data.train_labels().numpy()
        wanted = experiment.data.train_examples
        if wanted is not None and wanted > len(labels):
            raise InputError(f"data.train_examples: {wanted} is more than all {len(labels)}")
        rng = stream(self._seed, "partition")
        rows = rng.permutation(len(labels))[:wanted]
        self._labels = labels[rows]
        self._owners = deal(self._labels, experiment.partition, rng)
        self.train = Shares(rows, self._owners, self._clients)

    @cached_property
    def test(self) -> Shares:
        labels = self._data.test().labels.numpy()
        rng = stream(self._seed, "test partition")
        owners = rng.integers(self._clients, size=len(labels))
        for label in np.unique(self._labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            holdings = np.bincount(self._owners[self._labels == label], minlength=self._clients)
            owners[rows] = _in_proportion(len(rows), holdings)
        return Shares(np.arange(len(labels)), owners, self._clients)


def deal(labels: Indices, settings: data_schema.Partition, rng: np.random.Generator) -> Indices:
    """The owner of each row, for rows that are already shuffled."""
    total, clients = len(labels), settings.clients
    _require(total, clients, 1, "clients")
    owners = np.arange(total) % clients
    if isinstance(settings, data_schema.ShardPartition):
        _require(total, clients, settings.shards_per_client, "shards_per_client")
        shards = clients * settings.shards_per_client
        shard_owners = rng.permutation(shards) % clients
        owners[np.argsort(labels, kind="stable")] = shard_owners[np.arange(total) * shards // total]
    elif isinstance(settings, data_schema.DirichletPartition):
        _require(total, clients, settings.min_examples, "min_examples")
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            shares = rng.dirichlet(np.full(clients, settings.alpha))
            owners[rows] = _in_proportion(len(rows), shares)
        _top_up(owners, clients, settings.min_examples, rng)
    return owners


def _require(total: int, clients: int, each: int, key: str) -> None:
    if clients * each > total:
        raise InputError(
            f"partition.{key}: {clients} clients need {clients * each} training examples, "
            f"and there are {total}; lower it"
        )


def _in_proportion(count: int, shares: NDArray[np.float64] | Indices) -> Indices:
    cumulative = np.cumsum(shares)
    ends = np.rint(cumulative / cumulative[-1] * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(ends, prepend=0))


def _top_up(owners: Indices, clients: int, least: int, rng: np.random.Generator) -> None:
    """Move spare rows to clients with too few. Drawing again might never end for a small alpha."""
    sizes = np.bincount(owners, minlength=clients)
    needy = np.repeat(np.arange(clients), np.maximum(least - sizes, 0))
    by_owner = np.argsort(owners, kind="stable")
    place_in_share = np.arange(len(owners)) - np.repeat(sizes.cumsum() - sizes, sizes)
    owners[rng.choice(by_owner[place_in_share >= least], len(needy), replace=False)] = needy
