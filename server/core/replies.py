"""Taking in a round's replies: in order, after any resends, and leaving out the bad ones."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from umbel.common.errors import LONGEST_REFUSAL, NonFiniteError, PayloadError, one_line
from umbel.common.protocol import base_files, jobs
from umbel.common.tensors.layout import Snapshot
from umbel.server.core.aggregation import Update
from umbel.server.core.coordinator import Coordinator
from umbel.server.core.outcomes import Outcome
from umbel.server.core.validation import only_record, read_metrics
from umbel.server.grids.exchange import Exchange, Quorum
from umbel.server.grids.runtime import Runtime

log = logging.getLogger(__name__)

# What is added to a lattice's bits each time that a client cannot decode it.
_EXTRA_BITS = (2, 6, 14)
# Flower's default, for resends when another strategy runs the rounds.
_TIMEOUT_S = 3600.0

# Uses a reply, or raises PayloadError with the reason not to.
Read = Callable[[RecordDict, Outcome], Update | None]


def _next_attempt(reply: Message, resends: int) -> tuple[bool, int, int] | None:
    """For a job that its client could not use: more bits, and at last in full.

    Gives whether to send it in full, the extra bits, and the count to pass the next time.
    """
    code = reply.error.code if reply.has_error() else None
    if code not in (jobs.OUT_OF_DATE, jobs.UNDECODABLE) or resends > len(_EXTRA_BITS):
        return None
    if code == jobs.OUT_OF_DATE or resends == len(_EXTRA_BITS):
        return True, 0, len(_EXTRA_BITS) + 1
    return False, _EXTRA_BITS[resends], resends + 1


@dataclass
class Phase:
    """The training, or the evaluation, of one round."""

    kind: str
    config: ConfigRecord
    coordinator: Coordinator
    runtime: Runtime
    timeout: float | None
    quorum: Quorum
    # Whether too few clients answered, even after the wait.
    is_stalled: bool = False
    # For each usable reply: its client, whether that saved state, and any new mask of its own.
    _usable: list[tuple[int, bool, bytes | None]] = field(default_factory=list)
    # The clients that have asked for the base model. None is answered twice in a phase.
    _asked_for_base: set[int] = field(default_factory=set)

    def message(
        self, cid: int, full: bool = False, extra_bits: int = 0, extras: jobs.Extras | None = None
    ) -> Message:
        """`extras` go into this one job's config."""
        config = ConfigRecord({**self.config, **extras}) if extras else self.config
        content = self.coordinator.job(cid, config, full=full, extra_bits=extra_bits)
        if self.kind == MessageType.TRAIN:
            self.coordinator.add_named_tensors(cid, content)
        return Message(content, self.runtime.node_of(cid), self.kind)

    def again(
        self, cid: int, reply: Message, resends: int, extras: jobs.Extras | None = None
    ) -> tuple[Message, int] | None:
        """A job that its client could not use, in another form, and the count to pass next."""
        if attempt := _next_attempt(reply, resends):
            full, extra_bits, resends = attempt
            return self.message(cid, full, extra_bits, extras), resends
        lacks_base = reply.has_error() and reply.error.code == jobs.NEEDS_BASE
        if not lacks_base or cid in self._asked_for_base:
            return None
        self._asked_for_base.add(cid)
        # Otherwise as it was, so that the result does not depend on who had the base.
        message = self.message(cid, resends > len(_EXTRA_BITS), extras=extras)
        message.content[base_files.RECORD] = self.coordinator.base_sender.record_for(cid)
        return message, resends

    def send(self, cids: Iterable[int]) -> Exchange:
        quorum = self.quorum if self.kind == MessageType.TRAIN else None
        return Exchange(self.runtime, [self.message(cid) for cid in cids], self.timeout, quorum)

    def read_all(
        self, replies: Iterable[Message], read: Read
    ) -> Iterator[tuple[Outcome, Update | None]]:
        """In the order of client ids."""

        def sender(reply: Message) -> int:
            return self.runtime.client_of(reply.metadata.src_node_id)

        timeout = replies.timeout if isinstance(replies, Exchange) else _TIMEOUT_S
        self._usable.clear()
        for reply in replies if isinstance(replies, Exchange) else sorted(replies, key=sender):
            cid = sender(reply)
            found = self.read_one(cid, self._after_resends(cid, reply, timeout), read)
            del reply  # Before the next one is loaded.
            yield found
            del found
        self.is_stalled = isinstance(replies, Exchange) and replies.is_stalled

    def updates(self, replies: Iterable[Message]) -> Iterator[Update]:
        """The usable ones. Every client's outcome is noted."""
        for outcome, update in self.read_all(replies, self.read_update):
            self.coordinator.run.outcomes.train[outcome.cid] = outcome
            if update:
                yield update
            del update

    def read_update(
        self, reply: RecordDict, outcome: Outcome, base: Snapshot | None = None
    ) -> Update:
        report = outcome.report = read_metrics(only_record(reply, MetricRecord))
        self.check_count(outcome)
        return self.coordinator.read_update(outcome.cid, reply, report, base)

    @property
    def least_replies(self) -> int:
        return self.quorum.count if self.kind == MessageType.TRAIN else 0

    def check_count(self, outcome: Outcome) -> None:
        """Of a training job's report."""
        if self.kind != MessageType.TRAIN or (report := outcome.report) is None:
            return
        outcome.epsilon, sizes = report.metrics.get(jobs.EPSILON), self.coordinator.run.sizes
        if not report.examples:
            raise PayloadError("it has no examples")
        if sizes and report.examples > (most := sizes[outcome.cid]):
            raise PayloadError(
                f"it claims {report.examples} examples, but registered {most}; if its data was "
                "corrected, resume with --accept-changed-data"
            )

    def keep_only(self, cids: Collection[int]) -> None:
        """The others' replies were usable, but do not count."""
        self._usable = [usable for usable in self._usable if usable[0] in cids]

    def commit(self) -> None:
        """The usable replies count, so their clients go on from the state that they left."""
        for usable in self._usable:
            self.coordinator.accept(*usable)
        self._usable.clear()

    def _after_resends(self, cid: int, reply: Message, timeout: float | None) -> Message:
        resends = 0
        while attempt := self.again(cid, reply, resends):
            message, resends = attempt
            (reply,) = Exchange(self.runtime, [message], timeout)
        return reply

    def read_one(self, cid: int, reply: Message, read: Read) -> tuple[Outcome, Update | None]:
        if reply.has_error() and reply.error.code == jobs.DROPPED_OUT:
            return Outcome(cid, reason="it dropped out", dropped_out=True), None
        if reply.has_error() and reply.error.code == jobs.DECLINED:
            epsilon, why = jobs.DeclinedError.read(one_line(str(reply.error.reason)))
            self.coordinator.retired[cid] = why
            reason = f"it declined: {why}"
            return Outcome(cid, reason=reason, dropped_out=True, epsilon=epsilon), None
        if reply.has_error() and reply.error.reason == jobs.NOT_ENROLLED:
            # The log has said why, and need not in every round.
            return Outcome(cid, reason=jobs.NOT_ENROLLED), None
        outcome, update = Outcome(cid), None
        try:
            if reply.has_error():
                outcome.has_changed_data = reply.error.code == jobs.CHANGED_DATA
                raise PayloadError(f"it failed: {reply.error.reason}")
            if jobs.DURATION in (receipt := jobs.receipt(reply.content)):
                outcome.duration = jobs.number(receipt, jobs.DURATION)
            if jobs.LOST_STATE in receipt:
                outcome.has_lost_state = True
                log.warning(
                    "Round %s: client %d has lost its saved state, and goes on from none",
                    *(self.config[jobs.ROUND], cid),
                )
            if jobs.RETIRES in receipt:
                self.coordinator.retired[cid] = one_line(str(receipt[jobs.RETIRES]))
            update = read(reply.content, outcome)
        except PayloadError as error:
            outcome.reason = one_line(str(error), LONGEST_REFUSAL)
            outcome.non_finite = isinstance(error, NonFiniteError)
            number = self.config[jobs.ROUND]
            log.warning("Round %s: client %d is left out: %s", number, cid, outcome.reason)
        else:
            self._usable.append(
                (cid, bool(receipt.get(jobs.SAVED)), update.new_mask if update else None)
            )
        return outcome, update
