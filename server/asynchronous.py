"""What the strategies share whose jobs outlast a round."""

from collections.abc import Callable, Collection

from flwr.app import Error, Message, MessageType, MetricRecord

from umbel.common import jobs
from umbel.common.flower_internals import NODE_UNAVAILABLE
from umbel.common.storage import Tree
from umbel.server.driver import Orders, RoundResult
from umbel.server.flights import Flight, Flights
from umbel.server.outcomes import Outcomes
from umbel.server.replies import Phase, next_attempt
from umbel.server.shelf import Shelf
from umbel.server.strategy import FedAvg

# How often the server looks whether an absent client is back.
POLL_S = 0.05


class Asynchronous(FedAvg):
    """Runs only within an experiment. A subclass says how a round goes."""

    _flights: Flights

    def _run_round(self, number: int, phase: Phase, deadline_s: float) -> RoundResult:
        raise NotImplementedError

    def _open(self, saved: Tree | None, shelf: Shelf | None) -> None:
        assert self._coordinator is not None
        self._flights = Flights(self._runtime, self._coordinator, self._min_clients)
        if saved and shelf:
            self._flights.restore(saved["flights"], shelf)

    def _state(self, shelf: Shelf) -> Tree:
        return {"flights": self._flights.state(shelf)}

    def _train(self, number: int, orders: Orders) -> RoundResult:
        self._outcomes = Outcomes()
        phase = self._begin(MessageType.TRAIN, number, orders.arrays, orders.config, 0)
        self._instruct(phase, number)
        return self._run_round(number, phase, orders.timeout or float("inf"))

    def _evaluate(self, number: int, orders: Orders, is_last: bool) -> MetricRecord | None:
        """Clients are busy until the end, and then their scores leave no trace in their state."""
        if not is_last:
            return None
        self._flights.recall()
        self._commits_evaluation = False
        return super()._evaluate(number, orders, is_last)

    def _land(self, message_id: str) -> tuple[Flight, Message]:
        flight, reply = self._flights.land(message_id)
        if reply is None:
            job = flight.parcel.open(flight.cid, is_reply=False)
            reply = Message(Error(NODE_UNAVAILABLE, "no reply by the deadline"), reply_to=job)
        return flight, reply

    def _resend(
        self, phase: Phase, flight: Flight, reply: Message, extras: jobs.Extras, keep_base: bool
    ) -> bool:
        """Whether the client could not use its job, and has been sent it in another form."""
        if (attempt := next_attempt(reply, flight.resends)) is None:
            return False
        full, extra_bits, resends = attempt
        message = phase.message(flight.cid, full, extra_bits, extras)
        self._flights.launch(flight.cid, message, keep_base=keep_base, resends=resends)
        return True

    def _wait_for_quorum(
        self, is_enough: Callable[[], bool], lacking: Callable[[], Collection[int]]
    ) -> bool:
        """Whether enough of the lacking clients came back in time."""
        runtime, wait_s = self._runtime, self._quorum.wait_s
        self._quorum.warn(sorted(lacking()))
        until = runtime.now() + wait_s
        while not is_enough():
            if runtime.now() >= until:
                self._stall(lacking())
                return False
            runtime.sleep(POLL_S)
        return True

    def _stall(self, lacking: Collection[int]) -> None:
        """End the run with this round, which a resumed run does again."""
        self._outcomes.is_stalled, self._outcomes.quorum = True, self._quorum.count
        self._outcomes.absent = sorted(lacking)
