"""Does the jobs of one experiment: prepare, train, finish, and evaluate."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import nn

from umbel.client import quafl, sub_fedavg
from umbel.client.link import Link
from umbel.client.state import StateStore
from umbel.common import jobs, wire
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
from umbel.common.pace import Pace
from umbel.common.problem import Problem
from umbel.common.randomness import derive, stream
from umbel.common.training.batches import has_batch_norm, plan_batches, training_count
from umbel.common.training.control import Control
from umbel.common.training.job import Download, Job, Trained
from umbel.common.training.schedules import round_rates
from umbel.common.training.trainer import Trainer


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
        self.has_batch_norm = has_batch_norm(model)
        # Without a control this is the simulator, whose clock does the waiting.
        self._control, self._pace = control, Pace(experiment)
        self._rehearsal = experiment.timing.rehearse if control else 0.0
        self._counts_steps = experiment.counts_steps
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
            self._rehearse_link(cid, content, is_up=False)
            job = self.prepare(cid, content)
            trained = self.train(job)
            reply = self.finish(job, trained, 0.0)
        duration = time.perf_counter() - started
        if job.is_held and self._control:
            self._control.pause(None, unless_hurried=True)
        duration += self._rehearse_link(cid, reply, is_up=True)
        jobs.receipt(reply)[jobs.DURATION] = duration / (self._rehearsal or 1)
        return reply

    def prepare(self, cid: int, content: RecordDict) -> Job:
        experiment, ticket = self.experiment, Ticket.read(content)
        config = jobs.record(content, jobs.CONFIG, ConfigRecord)
        position = jobs.position(config, cid)
        if (self._rehearsal or not self._control) and self._pace.drops_out(position):
            raise jobs.DroppedOutError
        rows = self.problem.partition.train[cid]
        rows = rows[: training_count(experiment, len(rows))]
        rng = stream(experiment.seed, "batches", *position)
        plan = plan_batches(len(rows), experiment.train, rng, batch_norm=self.has_batch_norm)
        rates = round_rates(experiment, position[0], len(plan.sizes), plan.steps_per_epoch)
        told, download = dict(config.items()), self._receive(cid, content)
        if jobs.RATE_FACTOR in told:
            factor = jobs.number(told, jobs.RATE_FACTOR)
            rates = [rate * factor for rate in rates]
        moves = step_ends = own_start = None
        if kinds := experiment.train.augment:
            moves = draw_moves(len(plan.order), kinds, self.problem.data.input_shape, rng)
        if self._rehearsal:
            ends = self._pace.step_ends(position, len(plan.sizes), plan.steps_per_epoch)
            step_ends = (ends * self._rehearsal).tolist()
        if jobs.MIX in told:
            share = jobs.number(told, jobs.MIX)
            own_start = quafl.mixed_start(download.model, download.state, share)
        return Job(
            cid=cid,
            ticket=ticket,
            download=download,
            rows=rows,
            plan=plan,
            rates=rates,
            mu=jobs.number(told, jobs.MU, default=0.0),
            penalty=jobs.number(told, jobs.PENALTY, default=0.0),
            regrow=bool(told.get(jobs.REGROW)),
            seed=derive(experiment.seed, "dropout", *position),
            moves=moves,
            step_limit=int(jobs.number(told, jobs.STEP_LIMIT)) if jobs.STEP_LIMIT in told else None,
            step_ends=step_ends,
            is_held=bool(told.get(jobs.HELD)),
            progress=jobs.number(told, jobs.PROGRESS, default=1.0),
            own_start=own_start,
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
        steps = len(job.plan.sizes) if trained.steps is None else trained.steps
        metrics: dict[str, float] = {jobs.EXAMPLES: len(job.rows)}
        if steps:
            metrics[jobs.TRAIN_LOSS] = trained.loss.item()
        if trained.squared_loss is not None:
            metrics[jobs.SQUARED_LOSS] = trained.squared_loss.item()
        if self._counts_steps:
            metrics[jobs.STEPS] = steps
        records = {
            jobs.METRICS: filled(MetricRecord(), metrics),
            jobs.UMBEL: filled(ConfigRecord(), {jobs.DURATION: duration}),
        }
        reply, sent = filled(RecordDict(), records), {}
        if job.own_start is not None:
            model = self.layout.snapshot(trained.model)
            if job.progress != 1:
                model = job.own_start.toward(model, job.progress)
            self._link.send_whole(reply, job.download, model, derive(job.seed, "upload"))
            sent = quafl.remembered(model)
        elif job.download.is_packed:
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

    def _rehearse_link(self, cid: int, content: RecordDict, *, is_up: bool) -> float:
        """Take as long as the simulated device's link would, and return that time."""
        if not (self._rehearsal and self._control):
            return 0.0
        size = wire.wire_size(wire.pack_reply("", content, 1).start)
        seconds = self._rehearsal * self._pace.transfer_s(cid, size, is_up=is_up)
        self._control.pause(time.monotonic() + seconds)
        return seconds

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
