"""All that simulated clients need, in a form that can go to another process."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from torch import nn

from umbel.client.app import client_app
from umbel.client.state import FolderStore
from umbel.client.worker import Worker
from umbel.common import schema
from umbel.common.datasets import in_memory
from umbel.common.examples import Examples
from umbel.common.partition import Partition
from umbel.simulation.cohort_host import CohortHost
from umbel.simulation.host import Host
from umbel.simulation.tracing import Program


@dataclass(frozen=True)
class Setup:
    experiment: schema.Experiment
    train: Examples
    test: Examples
    # On the CPU, with its initial weights.
    model: nn.Module
    frozen: ArrayRecord
    state_folder: Path
    # For batched cohorts. It holds closures, and so crosses only to a forked process.
    program: Program | None = None

    def host(self, devices: Sequence[torch.device], stacked_threads: int | None = None) -> Host:
        experiment, data = self.experiment, in_memory(self.train, self.test)
        partition, store = Partition(experiment, data), FolderStore(self.state_folder)
        worker = Worker(experiment, data, partition, copy.deepcopy(self.model), devices, store)
        worker.set_frozen(self.frozen)
        if self.program is None:
            return Host(client_app(lambda cid, content: worker), experiment.partition.clients)
        return CohortHost(
            worker, self.program, devices[0], stacked_threads or experiment.train.threads
        )
