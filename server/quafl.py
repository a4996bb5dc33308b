"""The server's part of QuAFL (Zakerinia et al., 2024).

Each client holds an open job, on which it trains until it is contacted. A contact hurries that job,
and the next one carries the server's model as it was before the round.
"""

from functools import partial

import numpy as np
import torch
from flwr.app import RecordDict

from umbel.common import jobs
from umbel.common import strategy_schema as schema
from umbel.common.errors import UndecodableError
from umbel.common.randomness import stream
from umbel.common.storage import Tree
from umbel.server.aggregation import Blend, Mean, Update
from umbel.server.asynchronous import POLL_S, Asynchronous
from umbel.server.driver import RoundResult
from umbel.server.outcomes import Outcome
from umbel.server.replies import Phase
from umbel.server.runtime import Standing
from umbel.server.shelf import Shelf
from umbel.server.validation import Report


class QuAFL(Asynchronous):
    _section = schema.QuAFL
    _settings: schema.QuAFL

    def _open(self, saved: Tree | None, shelf: Shelf | None) -> None:
        super()._open(saved, shelf)
        # For each client: its steps over all contacts, and the number of those.
        self._work = saved["work"].numpy() if saved else np.zeros((2, self._min_clients))

    def _state(self, shelf: Shelf) -> Tree:
        return super()._state(shelf) | {"work": torch.from_numpy(self._work)}

    def _run_round(self, number: int, phase: Phase, deadline_s: float) -> RoundResult:
        size = self._settings.cohort_size(self._min_clients)
        if len(self._reachable()) < self._quorum.count and not self._wait_for_absent(
            lambda: len(self._reachable()) >= self._quorum.count
        ):
            return self._skip(number)
        for cid in self._flights.idle().tolist():
            self._launch(phase, cid, self._extras(phase, cid, size) | {jobs.MIX: 0.0})
        reachable = [cid for cid in self._reachable() if cid in self._flights.of_client]
        rng = stream(self._seed, "selection", number)
        cohort = phase.coordinator.selector.choose(
            reachable, min(size, len(reachable)), number, rng
        )
        for cid in cohort:
            self._flights.hurry(self._flights.of_client[cid])
        mean, until = Mean(by_examples=False), self._runtime.now() + self._settings.contact_s
        for cid in cohort:
            self._outcomes.train[cid] = self._contact(number, phase, cid, mean, until)

        used = sum(not outcome.reason for outcome in self._outcomes.train.values())
        for cid in cohort:
            if cid not in self._flights.of_client:
                extras = self._extras(phase, cid, used or size) | {jobs.REPEAT: 1}
                # What the server did not take in, the client must not give up.
                refused = {jobs.MIX: 0.0} if self._outcomes.train[cid].reason else {}
                self._launch(phase, cid, extras | refused)
        if not used:
            return self._skip(number)
        share = used / (used + 1) if self._settings.server_averaging else 1.0
        self._outcomes.step_share = share
        return self._step(number, Blend(mean, share, phase.coordinator.model.buffers))

    def _reachable(self) -> list[int]:
        """Without the absent, and those who have yet to answer an earlier contact."""
        runtime, flights = self._runtime, self._flights.open
        asked = [key for key, flight in flights.items() if flight.hurried_at is not None]
        standings = runtime.watch(asked, runtime.now()) if asked else {}
        owing = {flights[key].cid for key in asked if standings[key] != Standing.READY}
        away = owing.union(runtime.absent())
        return [cid for cid in range(self._min_clients) if cid not in away]

    def _extras(self, phase: Phase, cid: int, contacted: int) -> jobs.Extras:
        settings = self._settings
        extras: jobs.Extras = {
            jobs.HELD: True,
            jobs.MIX: 1 / (contacted + 1) if settings.client_averaging else 1.0,
        }
        if settings.server_averaging:
            # This makes up for the server's damping.
            factor = jobs.number(phase.config, jobs.RATE_FACTOR, default=1.0)
            extras[jobs.RATE_FACTOR] = factor * (contacted + 1) / contacted
        if settings.weight_by_speed and self._work[0, cid]:
            steps, contacts = self._work[:, self._work[0] > 0]
            own = self._work[0, cid] / self._work[1, cid]
            extras[jobs.PROGRESS] = float((steps / contacts).min() / own)
        return extras

    def _launch(self, phase: Phase, cid: int, extras: jobs.Extras) -> str:
        return self._flights.launch(cid, phase.message(cid, extras=extras), keep_base=False)

    def _contact(self, number: int, phase: Phase, cid: int, mean: Mean, until: float) -> Outcome:
        """Take a hurried client's model, asking again if either side cannot decode the other's."""
        outcome = Outcome(cid)
        while self._has_answered(cid, until):
            flight, reply = self._land(self._flights.of_client[cid])
            # A job that neither mixes nor trains brings back the client's model as it stands.
            again: jobs.Extras = {jobs.MIX: 0.0, jobs.STEP_LIMIT: 0}
            if self._resend(phase, flight, reply, again, keep_base=False):
                continue
            earlier = outcome.report
            try:
                outcome = phase.read_one(cid, reply, partial(self._fold, number, mean, earlier))
            except _TooFarError as error:
                # The new download gives the client a key near the server's, and so the bits.
                outcome = error.outcome
                phase.coordinator.accept(cid, True, None)
                self._launch(phase, cid, again)
                continue
            phase.commit()
            if outcome.report and not outcome.reason:
                self._work[:, cid] += outcome.steps or 0, 1
            return outcome
        # The job stays open, and its answer serves a later contact.
        self._flights.hurry(self._flights.of_client[cid])
        return Outcome(cid, reason="it did not answer the contact in time", dropped_out=True)

    def _fold(
        self, number: int, mean: Mean, earlier: Report | None, reply: RecordDict, outcome: Outcome
    ) -> Update:
        try:
            update = self._read_update(number, reply, outcome)
        except UndecodableError:
            if earlier is None:
                raise _TooFarError(outcome) from None
            raise
        outcome.report = earlier or outcome.report
        mean.add(update)
        return update

    def _has_answered(self, cid: int, until: float) -> bool:
        runtime, message_id = self._runtime, self._flights.of_client[cid]
        while cid not in runtime.absent():
            moment = until if runtime.is_virtual else min(until, runtime.now() + POLL_S)
            if (standing := runtime.watch([message_id], moment)[message_id]) != Standing.PENDING:
                return standing == Standing.READY
            if moment == until:
                break
        return False


class _TooFarError(Exception):
    """The server's model is too far from the client's for the lattice's bits."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
