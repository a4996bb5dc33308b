"""Does the jobs of one experiment: prepare, train, finish, and evaluate."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import nn

from umbel.client import sub_fedavg
from umbel.client.batches import plan_batches
from umbel.client.control import Control
from umbel.client.job import Job, Trained
from umbel.client.link import Download, Link
from umbel.client.schedules import round_rates
from umbel.client.state import StateStore
from umbel.client.training import Trainer
from umbel.common import jobs
from umbel.common.arrays import to_record, to_tensors
from umbel.common.augmentation import draw_moves
from umbel.common.compression_schema import SubFedAvg
from umbel.common.devices import has_room, threads
from umbel.common.evaluation import Score, evaluate
from umbel.common.examples import Examples
from umbel.common.flower_internals import filled
from umbel.common.jobs import Ticket
from umbel.common.layout import Layout, Snapshot, check_entries, copy_into
from umbel.common.masks import Mask, masked
from umbel.common.problem import Problem
from umbel.common.randomness import derive, stream


class Worker:
    """Serves one client in `fl-client`, and all of them in the simulator."""

    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        devices: Sequence[torch.device],
        store: StateStore,
        control: Control | None = None,
    ) -> None:
        self.problem, self.model = problem, model
        self.experiment = experiment = problem.experiment
        self.layout = Layout.of_module(model)
        initial = self.layout.snapshot(model.state_dict()).weights.cpu()
        self._link = Link(self.layout, experiment.compression.up, initial)
        self._trainer = Trainer(experiment, problem.task, model, devices, control)
        self._device, self._store = devices[0], store
        self.has_batch_norm = any(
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
        rows = self.problem.partition.train[cid]
        if isinstance(experiment.pruning, SubFedAvg):
            rows = rows[: sub_fedavg.training_count(len(rows), experiment.pruning)]
        rng = stream(experiment.seed, "batches", round_number, cid)
        plan = plan_batches(len(rows), experiment.train, rng, batch_norm=self.has_batch_norm)
        moves = None
        if kinds := experiment.train.augment:
            moves = draw_moves(len(plan.order), kinds, self.problem.data.input_shape, rng)
        return Job(
            cid=cid,
            ticket=ticket,
            download=self._receive(cid, content),
            rows=rows,
            plan=plan,
            rates=round_rates(experiment, round_number, len(plan.sizes), plan.steps_per_epoch),
            mu=jobs.number(config, jobs.MU, default=0.0),
            penalty=jobs.number(config, jobs.PENALTY, default=0.0),
            regrow=bool(config.get(jobs.REGROW)),
            seed=derive(experiment.seed, "dropout", round_number, cid),
            moves=moves,
        )

    def train(self, job: Job) -> Trained:
        return self._trainer.train(job, self._share("train", job.cid))

    def finish(
        self,
        job: Job,
        trained: Trained,
        duration: float,
        stand_in: ArrayRecord | None = None,
    ) -> RecordDict:
        """The reply. A `stand_in` is sent in place of the trained model."""
        metrics = {jobs.EXAMPLES: len(job.rows), jobs.TRAIN_LOSS: trained.loss.item()}
        records = {
            jobs.METRICS: filled(MetricRecord(), metrics),
            jobs.UMBEL: filled(ConfigRecord(), {jobs.DURATION: duration}),
        }
        reply, sent = filled(RecordDict(), records), {}
        if job.download.is_packed:
            model, seed = self.layout.snapshot(trained.model), derive(job.seed, "upload")
            new_mask = self._next_own_mask(job, model, trained.after_first_epoch)
            sent = self._link.send(
                reply, job.download, model, seed, everything=job.regrow, new_mask=new_mask
            )
        else:
            reply[jobs.ARRAYS] = stand_in or to_record(trained.model)
        self._store.keep(job.cid, job.ticket, job.download.state | trained.state | sent, reply)
        return reply

    def evaluate(self, cid: int, content: RecordDict) -> RecordDict:
        """Score the global model, or the client's own sub-network of it."""
        settings = self.experiment.evaluation
        reply = RecordDict()
        with threads(self.experiment.train.threads):
            download = self._receive(cid, content)
            self.layout.load(self.model, download.model)
            if self.problem.is_scored_by_clients:
                reply[jobs.METRICS] = self._score("test", cid, "client")
            if settings.train:
                reply[jobs.ON_TRAINING_DATA] = self._score("train", cid, "global_train")
        if download.is_packed:
            self._store.keep(cid, Ticket.read(content), download.state, reply)
        return reply

    def _receive(self, cid: int, content: RecordDict) -> Download:
        return self._link.receive(content, self._store.load(cid, Ticket.read(content)))

    def _next_own_mask(
        self, job: Job, model: Snapshot, after_first_epoch: torch.Tensor | None
    ) -> Mask:
        settings = self.experiment.pruning
        if not isinstance(settings, SubFedAvg) or after_first_epoch is None:
            return None
        weights, early = model.weights.cpu(), after_first_epoch.cpu()
        share = self._share("train", job.cid)

        def accuracy_with(mask: torch.Tensor) -> float:
            self.layout.load(self.model, Snapshot(masked(weights, mask), model.buffers))
            held_out = share.subset(torch.arange(len(job.rows), len(share)))
            return self._evaluate(held_out).figures.get("accuracy", 0.0)

        mask = job.download.mask
        return sub_fedavg.next_mask(settings, self.layout, mask, early, weights, accuracy_with)

    def _score(self, part: Literal["train", "test"], cid: int, prefix: str) -> MetricRecord:
        score = self._evaluate(self._share(part, cid))
        return MetricRecord({jobs.EXAMPLES: score.examples, **score.named(prefix), **score.tallies})

    def _evaluate(self, examples: Examples) -> Score:
        batch_size = self.experiment.evaluation.batch_size
        return evaluate(self.model, examples, batch_size, self.problem.task)

    def _load_share(self, part: Literal["train", "test"], cid: int) -> Examples:
        data, partition = self.problem.data, self.problem.partition
        if part == "train":
            share = data.train().subset(partition.train[cid])
        else:
            share = data.held_out().subset(partition.test[cid])
        return share.to(self._device) if has_room(self._device, share.nbytes) else share
