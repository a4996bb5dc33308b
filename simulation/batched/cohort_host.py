"""Answering a group of training jobs together."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from flwr.app import ArrayRecord, MessageType, RecordDict
from flwr.clientapp import ClientApp

from umbel.client.workers.worker import Worker
from umbel.common.data.examples import Examples
from umbel.common.errors import OUT_OF_MEMORY, PayloadError, RunError, is_out_of_memory
from umbel.common.protocol import jobs
from umbel.common.protocol.arrays import to_record
from umbel.common.techniques import client_parts
from umbel.common.tensors.devices import has_room, threads
from umbel.common.tensors.raw import Tensors
from umbel.common.training.assignment import Trained
from umbel.common.training.job import Job
from umbel.common.transport import wire
from umbel.simulation.host import Envelope, Host

# Trains jobs that come longest first. Given their shares, it may give their mean model too.
# If it trains each only when that is asked for, the state of the one before is saved meanwhile.
TrainGroup = Callable[
    [Sequence[Job], Examples, torch.Tensor | None], tuple[Iterable[Trained], Tensors | None]
]


class CohortHost(Host):
    def __init__(
        self, app: ClientApp, worker: Worker, train: TrainGroup, threads: int, sends_means: bool
    ) -> None:
        """`sends_means` says that the server needs only the mean of a group's models."""
        clients, device = worker.experiment.partition.clients, worker.local.device
        super().__init__(app, clients)
        self._worker, self._train_group, self._threads = worker, train, threads
        examples = worker.problem.data.train()
        self._examples = examples.to(device) if has_room(device, examples.nbytes) else examples
        self._has_parts = bool(client_parts(worker.experiment, worker.problem.techniques))
        self._sends_means, self._workers = sends_means, list[Worker]()

    def answer(self, envelopes: Sequence[Envelope]) -> list[Envelope]:
        started, answers, seen = time.perf_counter(), [], wire.Seen()
        members: list[tuple[Job, Worker, Envelope]] = []
        with threads(self._worker.experiment.train.threads):
            for envelope in envelopes:
                worker = self._worker_at(len(members))
                if (job := _prepared(worker, envelope.cid, *envelope.raw.content(seen))) is None:
                    answers += super().answer([envelope])
                else:
                    members.append((job, worker, envelope))
            members.sort(key=lambda member: -len(member[0].sizes))
            found = self._train([job for job, *_ in members]) if members else ()
            with self._worker.store.writing_behind():
                replies = [
                    worker.finish(job, trained, 0.0, mean)
                    for (job, worker, _), (trained, mean) in zip(members, found, strict=True)
                ]
        duration = (time.perf_counter() - started) / len(envelopes)
        for (*_, (cid, raw)), reply in zip(members, replies, strict=True):
            jobs.receipt(reply)[jobs.DURATION] = duration
            answers.append(Envelope(cid, wire.pack_reply(MessageType.TRAIN, reply, raw.id)))
        return answers

    def _worker_at(self, place: int) -> Worker:
        """Parts need a model of their own."""
        if not self._has_parts:
            return self._worker
        if place == len(self._workers):
            self._workers.append(self._worker.twin())
        return self._workers[place]

    def _train(self, members: list[Job]) -> Iterator[tuple[Trained, ArrayRecord | None]]:
        """Each job's result, with the group's mean model if every member may reply with that."""
        shares = None
        if self._sends_means and not members[0].download.is_packed:
            by_examples = self._worker.experiment.strategy.weighs_by_examples
            counts = [len(job.rows) if by_examples else 1 for job in members]
            shares = torch.tensor(counts, dtype=torch.float64) / sum(counts)
        try:
            with threads(self._threads):
                results, mean = self._train_group(members, self._examples, shares)
            record = None if mean is None else to_record(mean)
            yield from ((trained, record) for trained in results)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise RunError(f"{OUT_OF_MEMORY}, or set simulation.batched = false") from error
            raise RunError(
                f"a batched cohort failed: {error}; set simulation.batched = false"
            ) from error


def _prepared(worker: Worker, cid: int, kind: str, content: RecordDict) -> Job | None:
    """None for a message that the ClientApp itself must answer."""
    if kind != MessageType.TRAIN:
        return None
    try:
        job = worker.prepare(cid, content)
    except (jobs.DroppedOutError, jobs.DeclinedError, jobs.OutOfDateError, PayloadError):
        return None
    # Batch norm fails on a batch of one, and the ordinary loop reports that for this client.
    return None if not job.sizes or (job.model.has_batch_norm and 1 in job.sizes) else job
