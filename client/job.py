"""A prepared piece of training, and its result."""

from dataclasses import dataclass

from torch import Tensor

from umbel.client.batches import BatchPlan
from umbel.common.jobs import Ticket
from umbel.common.layout import Snapshot
from umbel.common.storage import Tree


@dataclass(frozen=True)
class Job:
    cid: int
    ticket: Ticket
    start: Snapshot
    # The client's rows of the training set.
    rows: Tensor
    plan: BatchPlan
    rates: list[float]
    mu: float
    # Seeds dropout and any other randomness in the model.
    seed: int
    # What the client kept from its last accepted job.
    state: Tree


@dataclass(frozen=True)
class Trained:
    model: Snapshot
    # Left on the training device, so that training itself never waits for the host.
    loss: Tensor
    # The entries of the client's state that training changed.
    state: Tree
