"""Does the jobs of one experiment: prepare, train, finish, and evaluate."""

import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import nn

from umbel.client.batches import plan_batches
from umbel.client.job import Job, Trained
from umbel.client.schedules import round_rates
from umbel.client.state import StateStore
from umbel.client.training import Trainer
from umbel.common import jobs, schema
from umbel.common.arrays import to_record, to_tensors
from umbel.common.datasets import DataSet
from umbel.common.devices import has_room, threads
from umbel.common.evaluation import evaluate
from umbel.common.examples import Examples
from umbel.common.jobs import Ticket
from umbel.common.layout import Layout, Snapshot, check_entries, copy_into
from umbel.common.partition import Partition
from umbel.common.randomness import derive, stream
from umbel.common.storage import Tree


class Worker:
    """Serves one client in `fl-client`, and all of them in the simulator."""

    def __init__(
        self,
        experiment: schema.Experiment,
        data: DataSet,
        partition: Partition,
        model: nn.Module,
        devices: Sequence[torch.device],
        store: StateStore,
        cancelled: threading.Event | None = None,
    ) -> None:
        self.experiment, self.data, self.model = experiment, data, model
        self.layout = Layout.of_module(model)
        self.partition = partition
        self._trainer = Trainer(experiment, model, devices, cancelled)
        self._device, self._store = devices[0], store
        self._batch_norm = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()
        )
        # A real client asks for the same two shares again and again, so they stay on its device.
        self._share = lru_cache(maxsize=2)(self._load_share)

    def set_frozen(self, record: ArrayRecord) -> None:
        frozen = to_tensors(record)
        check_entries(frozen, self.layout.frozen)
        copy_into(self.model, frozen)

    def run(self, cid: int, content: RecordDict) -> RecordDict:
        """Do all three steps of a training job."""
        with threads(self.experiment.train.threads):
            started = time.perf_counter()
            job = self.prepare(cid, content)
            trained = self.train(job)
            return self.finish(job, trained, time.perf_counter() - started)

    def prepare(self, cid: int, content: RecordDict) -> Job:
        experiment, ticket = self.experiment, Ticket.read(content)
        config = jobs.record(content, jobs.CONFIG, ConfigRecord)
        round_number = int(jobs.number(config, jobs.ROUND))
        state = self._store.load(cid, ticket)
        rows = self.partition.train[cid]
        rng = stream(experiment.seed, "batches", round_number, cid)
        plan = plan_batches(len(rows), experiment.train, rng, batch_norm=self._batch_norm)
        return Job(
            cid=cid,
            ticket=ticket,
            start=self._receive(content),
            rows=rows,
            plan=plan,
            rates=round_rates(experiment, round_number, len(plan.sizes), plan.steps_per_epoch),
            mu=jobs.number(config, jobs.MU, default=0.0),
            seed=derive(experiment.seed, "dropout", round_number, cid),
            state=state,
        )

    def train(self, job: Job) -> Trained:
        return self._trainer.train(job, self._share("train", job.cid))

    def finish(self, job: Job, trained: Trained, duration: float) -> RecordDict:
        metrics = MetricRecord({jobs.EXAMPLES: len(job.rows), jobs.TRAIN_LOSS: trained.loss.item()})
        reply = RecordDict(
            {jobs.ARRAYS: to_record(self.layout.tensors(trained.model)), jobs.METRICS: metrics}
        )
        self._keep(job.cid, job.ticket, job.state | trained.state, reply)
        jobs.receipt(reply)[jobs.DURATION] = duration
        return reply

    def evaluate(self, cid: int, content: RecordDict) -> RecordDict:
        """Score the global model on the client's test data, its training data, or both."""
        settings = self.experiment.evaluation
        reply = RecordDict()
        with threads(self.experiment.train.threads):
            self.layout.load(self.model, self._receive(content))
            if settings.clients:
                reply[jobs.METRICS] = self._score("test", cid, "client")
            if settings.train:
                reply[jobs.ON_TRAINING_DATA] = self._score("train", cid, "global_train")
        return reply

    def _receive(self, content: RecordDict) -> Snapshot:
        tensors = to_tensors(jobs.record(content, jobs.ARRAYS, ArrayRecord))
        check_entries(tensors, self.layout.travelling)
        return self.layout.snapshot(tensors)

    def _keep(self, cid: int, ticket: Ticket, state: Tree, reply: RecordDict) -> None:
        if state:
            self._store.save(cid, ticket, state)
            jobs.receipt(reply)[jobs.SAVED] = 1

    def _score(self, part: Literal["train", "test"], cid: int, prefix: str) -> MetricRecord:
        score = evaluate(self.model, self._share(part, cid), self.experiment.evaluation.batch_size)
        return MetricRecord({jobs.EXAMPLES: score.examples, **score.named(prefix)})

    def _load_share(self, part: Literal["train", "test"], cid: int) -> Examples:
        if part == "train":
            share = self.data.train().subset(self.partition.train[cid])
        else:
            share = self.data.test().subset(self.partition.test[cid])
        return share.to(self._device) if has_room(self._device, share.nbytes) else share
