"""The server's state during a run: it writes jobs, reads updates, and steps the global model."""

import secrets
from functools import cached_property

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from umbel.common import jobs, schema
from umbel.common.arrays import Tensors, to_record, to_tensors
from umbel.common.errors import NonFiniteError
from umbel.common.jobs import Briefing, Ticket
from umbel.common.layout import Layout, Snapshot, all_finite
from umbel.common.storage import Tree
from umbel.server.aggregation import Aggregator, Update
from umbel.server.optimizers import build_server_optimizer
from umbel.server.roster import Roster
from umbel.server.validation import check_values, read_whole_model


def new_run_id() -> int:
    """Names the run in its clients' state folders. Always as long, so byte counts repeat."""
    return secrets.randbits(47) | 2**47


class Coordinator:
    def __init__(
        self,
        strategy: schema.Strategy,
        layout: Layout,
        model: Snapshot,
        *,
        run_id: int,
        briefing: Briefing | None = None,
    ) -> None:
        self.layout, self.model = layout, model
        self.version = 0
        self.roster = Roster()
        self._run_id, self._briefing = run_id, briefing
        self._optimizer = build_server_optimizer(strategy)
        self._optimizer_state: Tensors = {}
        self._last_job = 0
        self._tickets: dict[int, Ticket] = {}

    @cached_property
    def arrays(self) -> ArrayRecord:
        """The global model in Flower's form. Hand out copies: callers may change them."""
        return to_record(self.layout.tensors(self.model))

    def set_model(self, model: Snapshot) -> None:
        self.model = model
        self.version += 1
        vars(self).pop("arrays", None)

    def adopt(self, arrays: ArrayRecord) -> None:
        """Make these arrays the global model, unless they already are."""
        if dict(arrays) != dict(self.arrays):
            self.set_model(self.layout.snapshot(to_tensors(arrays)))

    def job(self, cid: int, config: ConfigRecord, attempt: int = 0) -> RecordDict:
        """A job's content. A later attempt assumes less about what the client holds."""
        self._last_job += 1
        ticket = self._tickets[cid] = Ticket(
            run=self._run_id,
            job=self._last_job,
            version=self.version,
            accepted=self.roster.get("accepted", cid),
            durable=self.roster.get("durable", cid),
            briefing=self._briefing.checksum if self._briefing else 0,
            attempt=attempt,
        )
        content = RecordDict({jobs.ARRAYS: self.arrays, jobs.CONFIG: config})
        ticket.write(content)
        if self._briefing and (attempt or not self.roster.get("briefed", cid)):
            self._briefing.write(content)
        return content

    def read_update(self, reply: RecordDict, examples: int) -> Update:
        delta, buffers = read_whole_model(reply, self.layout, self.model)
        check_values(delta, buffers, self.layout, self.model)
        return Update(delta, buffers, examples)

    def accept(self, cid: int, reply: RecordDict) -> None:
        """Let the client go on from the state that this job left."""
        ticket = self._tickets.pop(cid)
        self.roster.set("briefed", cid, 1)
        if jobs.receipt(reply).get(jobs.SAVED):
            self.roster.set("accepted", cid, ticket.job)

    def apply(self, aggregator: Aggregator) -> None:
        delta, buffers = aggregator.result()
        step, optimizer_state = self._optimizer(delta, self._optimizer_state)
        weights = self.layout.round_to_types(self.model.weights + step)
        if not all_finite(weights):
            raise NonFiniteError("the combined model holds NaN or infinity")
        self._optimizer_state = optimizer_state
        self.set_model(Snapshot(weights, buffers))

    def state(self) -> Tree:
        return {
            "weights": self.model.weights,
            "buffers": self.model.buffers,
            "version": self.version,
            "last_job": self._last_job,
            "optimizer": self._optimizer_state,
            "roster": self.roster.state(),
        }

    def restore(self, state: Tree) -> None:
        self.set_model(Snapshot(state["weights"], state["buffers"]))
        self.version, self._last_job = state["version"], state["last_job"]
        self._optimizer_state = state["optimizer"]
        self.roster.restore(state["roster"])
