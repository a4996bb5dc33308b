"""All that simulated clients need, in a form that can go to another process."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from torch import nn

from umbel.client.app import client_app
from umbel.client.party import Parties
from umbel.client.workers.choice import worker_class
from umbel.client.workers.state import FolderStore
from umbel.common.config import schema
from umbel.common.secure.identity import Identity
from umbel.common.techniques import client_parts
from umbel.common.training.client_part import ClientPart
from umbel.common.training.problem import Problem
from umbel.common.util.memory import keep_freed_memory
from umbel.server.techniques import server_parts
from umbel.simulation.batched.cohort import train_stacked
from umbel.simulation.batched.cohort_host import CohortHost, TrainGroup
from umbel.simulation.batched.program import Program
from umbel.simulation.compiled.cohort import train_compiled
from umbel.simulation.compiled.network import Network
from umbel.simulation.host import Host


@dataclass(frozen=True)
class ClientSetup:
    problem: Problem
    # On the CPU, with its initial weights. A process's one host takes it over.
    model: nn.Module
    frozen: ArrayRecord
    state_folder: Path
    # Where personal models are saved, if they are.
    personal_folder: Path | None = None
    # For batched cohorts. It holds closures, and so crosses only to a forked process.
    program: Program | None = None
    # If those are trained by the compiled kernels.
    network: Network | None = None

    @property
    def experiment(self) -> schema.Experiment:
        return self.problem.experiment

    def host(self, devices: Sequence[torch.device], stacked_threads: int | None = None) -> Host:
        experiment, store = self.experiment, FolderStore(self.state_folder)
        self.problem.load_codecs()
        keep_freed_memory()
        # Spawned processes would all train the same memory. Others need no copy, which drops hooks.
        shared = any(weight.is_shared() for weight in self.model.parameters())
        model = copy.deepcopy(self.model) if shared else self.model
        parties = Parties(Identity.simulated)
        worker = worker_class(experiment)(self.problem, model, devices, store, parties=parties)
        worker.set_frozen(self.frozen)
        if folder := self.personal_folder:
            worker.save_to = lambda cid: folder / f"client-{cid}.safetensors"
        app = client_app(lambda cid, content: worker, parties=parties)
        if self.program is None:
            return Host(app, experiment.partition.clients)
        # A deadline may leave out some members of a group, and so may a secure sum.
        sends_means = not (experiment.counts_steps or experiment.secure_aggregation) and all(
            spec.kind.takes_group_means
            for spec in server_parts(experiment, self.problem.techniques)
        )
        sends_means &= all(
            spec.kind.outgoing is ClientPart.outgoing
            for spec in client_parts(experiment, self.problem.techniques)
        )
        threads = stacked_threads or experiment.train.threads
        train: TrainGroup = partial(train_stacked, self.program)
        if self.network:
            train = partial(train_compiled, self.network)
        return CohortHost(app, worker, train, threads, sends_means)
