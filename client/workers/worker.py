"""Does the jobs of one experiment: prepare, train, finish, and evaluate."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, Protocol, Self

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import nn

from umbel.client.party import Parties
from umbel.client.workers.rounded_summand import RoundedSummand
from umbel.client.workers.secure import SecureUplink
from umbel.client.workers.state import FolderStore
from umbel.client.workers.summand import SummandOf
from umbel.client.workers.transfer import ModelTransfer
from umbel.client.workers.uplink import OpenUplink, Uplink
from umbel.common.codecs.shared_basis import Basis
from umbel.common.data.examples import Examples, concatenate
from umbel.common.errors import PayloadError, RunError, details_withheld
from umbel.common.pretrained.base import base_sha256
from umbel.common.protocol import jobs, named_tensors
from umbel.common.protocol.arrays import to_tensors
from umbel.common.protocol.flower_internals import filled
from umbel.common.protocol.jobs import Ticket
from umbel.common.techniques import client_parts
from umbel.common.tensors.devices import CPU, has_room, threads
from umbel.common.tensors.layout import copy_into
from umbel.common.tensors.storage import save_tensors
from umbel.common.training.assignment import Download, Trained
from umbel.common.training.control import CancelledError, Control
from umbel.common.training.device_speed import DeviceSpeeds
from umbel.common.training.job import Job
from umbel.common.training.local_model import LocalModel
from umbel.common.training.problem import Problem
from umbel.common.training.trainer import train
from umbel.common.transport import wire
from umbel.common.util.files import make_folder

# Umbel's own errors, which quote nothing of a site's data.
_HARMLESS = (CancelledError, RunError, PayloadError)
_PROTOCOL = (jobs.OutOfDateError, jobs.DroppedOutError, jobs.DeclinedError)


class JobLimits(Protocol):
    """Each raises RefusalError for a job that the site does not do."""

    def check_training(self, job: Job) -> None: ...

    def check_scoring(self) -> None: ...


class Worker:
    """Serves one client in `fl-client`, and all of them in the simulator."""

    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        devices: Sequence[torch.device],
        store: FolderStore,
        control: Control | None = None,
        parties: Parties | None = None,
    ) -> None:
        self.problem, self.model = problem, model
        self.experiment = experiment = problem.experiment
        self.local = LocalModel(experiment, problem.task, model, devices, problem.data.input_shape)
        self.layout, self._parts = self.local.layout, client_parts(experiment, problem.techniques)
        # Where each client's personal model is saved whenever it is scored.
        self.save_to: Callable[[int], Path] | None = None
        self.limits: JobLimits | None = None
        initial = self.layout.snapshot(model.state_dict()).weights.cpu()
        basis = Basis.of_experiment(experiment, self.layout)
        self._transfer = ModelTransfer(self.layout, experiment.compression.up, initial, basis)
        self.store = store
        self._uplink: Uplink = OpenUplink(self._transfer)
        if experiment.secure_aggregation:
            assert parties is not None
            self._uplink = SecureUplink(problem, store, parties, self._summand_of())
        # Without a control this is the simulator, whose clock does the waiting.
        self._control, self._speeds = control, DeviceSpeeds(experiment)
        self._rehearsal = experiment.timing.rehearse if control else 0.0
        self._counts_steps = experiment.counts_steps
        # A real client asks for the same two shares again and again, so they stay on its device.
        self._share = lru_cache(maxsize=2)(self._load_share)

    def twin(self) -> Self:
        """With a model of its own, so that both can have a job in hand."""
        other, local = copy.copy(self), self.local
        other.model = copy.deepcopy(self.model)
        other.local = LocalModel(
            self.experiment, self.problem.task, other.model, [local.device], local.input_shape
        )
        other.local.frozen = local.frozen
        return other

    def brief(self, briefing: jobs.Briefing) -> None:
        self.set_frozen(briefing.frozen)
        self._uplink.brief(briefing.text, self.local.frozen)

    def set_frozen(self, record: ArrayRecord) -> None:
        self.local.frozen = to_tensors(record, self.layout.frozen)
        copy_into(self.model, self.local.frozen)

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
        position = jobs.position(jobs.record(content, jobs.CONFIG, ConfigRecord), cid)
        if not position[0]:
            raise PayloadError("there is no round 0 to train in")
        if (self._rehearsal or not self._control) and self._speeds.drops_out(position):
            raise jobs.DroppedOutError
        job = self._planned_job(cid, content, self._receive(cid, content))
        for part in job.parts:
            tensors = named_tensors.read(content, part.record, part.expects())
            part.received = {name: value.to(self.local.device) for name, value in tensors.items()}
        if self._rehearsal:
            ends = self._speeds.step_ends(position, len(job.plan.sizes), job.plan.steps_per_epoch)
            job.step_ends = (ends * self._rehearsal).tolist()
        return job

    def train(self, job: Job) -> Trained:
        with self._withholding():
            return train(job, self._control)

    def finish(
        self, job: Job, trained: Trained, duration: float, stand_in: ArrayRecord | None = None
    ) -> RecordDict:
        """The reply. A `stand_in` is sent in place of the trained model."""
        with self._withholding():
            for part in job.using("outgoing"):
                trained = replace(trained, model=part.outgoing(trained.model))
            reply, state = self._uplink.update(job, trained, self._metrics(job, trained), stand_in)
        reply[jobs.UMBEL] = filled(ConfigRecord(), {jobs.DURATION: duration})
        if ticket := job.download.ticket:
            self.store.keep(job.cid, ticket, job.state_after(trained) | state, reply)
        return reply

    def evaluate(self, cid: int, content: RecordDict) -> RecordDict:
        """Score the global model as this client holds it, and again if a part personalises it."""
        if self.limits:
            self.limits.check_scoring()
        scores, score = {}, self.local.score
        with threads(self.experiment.train.threads), self._withholding():
            job = self._job(cid, content, self._receive(cid, content))
            job.load()
            if jobs.only_scores(content) == jobs.ALL_ROWS:
                rows = concatenate([self._labelled_share(cid), self._share("test", cid).to(CPU)])
                return self._uplink.scores(job, {"global_train": score(rows)})
            if self.problem.is_scored_by_clients:
                scores["client"] = score(self._share("test", cid))
            if self.experiment.evaluation.train:
                scores["global_train"] = score(self._share("train", cid))
            if [part for part in job.parts if part.personalise()]:
                scores["personal"] = score(self._share("test", cid))
            if self.save_to and not jobs.only_scores(content):
                make_folder((path := self.save_to(cid)).parent)
                save_tensors(path, self.model.state_dict(), base_sha256(self.experiment))
        reply = self._uplink.scores(job, scores)
        if job.download.is_packed:
            self.store.keep(cid, Ticket.read(content), job.download.state, reply)
        return reply

    def _summand_of(self) -> SummandOf:
        """How an update becomes the input of a secure sum."""
        return RoundedSummand(self.problem)

    def _withholding(self) -> AbstractContextManager[None]:
        """The text of an error can quote a row, a loss or a weight."""
        if self.experiment.secure_aggregation or self.experiment.privacy_of("example"):
            return details_withheld(*_HARMLESS, *_PROTOCOL)
        return nullcontext()

    def _metrics(self, job: Job, trained: Trained) -> dict[str, float]:
        metrics: dict[str, float] = {jobs.EXAMPLES: len(job.rows)}
        if trained.steps:
            metrics[jobs.TRAIN_LOSS] = trained.loss.item()
        for part in job.parts:
            metrics |= part.reported()
        if self._counts_steps:
            metrics[jobs.STEPS] = trained.steps
        return metrics

    def _job(self, cid: int, content: RecordDict, download: Download) -> Job:
        config = dict(jobs.record(content, jobs.CONFIG, ConfigRecord).items())
        rows = self.problem.partition.train[cid]
        rows = rows[: self.problem.partition.training_count(self.experiment, cid)]
        job = Job(self.local, cid, config, download, rows, partial(self._share, "train", cid))
        return job.with_parts(self._parts)

    def _planned_job(self, cid: int, content: RecordDict, download: Download) -> Job:
        job = self._job(cid, content, download).planned()
        if self.limits:
            self.limits.check_training(job)
        return job

    def _rehearse_link(self, cid: int, content: RecordDict, *, is_up: bool) -> float:
        """Take as long as the simulated device's link would, and return that time."""
        if not (self._rehearsal and self._control):
            return 0.0
        size = wire.wire_size(wire.pack_reply("", content, 1).start)
        seconds = self._rehearsal * self._speeds.transfer_s(cid, size, is_up=is_up)
        self._control.pause(time.monotonic() + seconds)
        return seconds

    def _receive(self, cid: int, content: RecordDict) -> Download:
        ticket = Ticket.read(content)
        return self._transfer.receive(content, self.store.load(cid, ticket), ticket)

    def _labelled_share(self, cid: int) -> Examples:
        rows = self.problem.partition.train[cid]
        if self.experiment.semi_supervised:
            rows = rows[self.problem.data.train_labels()[rows] >= 0]
        return self.problem.data.train().subset(rows)

    def _load_share(self, part: Literal["train", "test"], cid: int) -> Examples:
        data, partition = self.problem.data, self.problem.partition
        if part == "train":
            share = self.problem.training_share(cid)
        else:
            share = data.held_out().subset(partition.test[cid])
        return share.to(self.local.device) if has_room(self.local.device, share.nbytes) else share
