"""The one server loop. It knows neither the technique nor the Grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from umbel.common.errors import listing
from umbel.server.exchange import Exchange
from umbel.server.outcomes import BELOW_QUORUM, Outcomes
from umbel.server.runtime import Traffic

if TYPE_CHECKING:
    from umbel.server.strategy import FedAvg

_MOST_EMPTY_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    number: int
    arrays: ArrayRecord
    train: MetricRecord
    evaluation: MetricRecord
    outcomes: Outcomes
    traffic: dict[int, Traffic]
    # Why the run must stop here. Empty if it can go on.
    failure: str

    @property
    def bytes_up(self) -> int:
        return sum(traffic.up for traffic in self.traffic.values())

    @property
    def bytes_down(self) -> int:
        return sum(traffic.down for traffic in self.traffic.values())


def drive(
    strategy: "FedAvg",
    grid: Grid,
    arrays: ArrayRecord,
    rounds: range,
    timeout: float | None = None,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    is_evaluated: Callable[[int], bool] = lambda number: True,
) -> Iterator[Round]:
    """Run rounds, yielding after each, so that the caller can save it before the next begins."""
    runtime = strategy._runtime_of(grid)
    empty_rounds = 0
    for number in rounds:
        messages = strategy.configure_train(number, arrays, train_config or ConfigRecord(), grid)
        replies = Exchange(runtime, messages, timeout, strategy._quorum)
        new_arrays, train = strategy.aggregate_train(number, replies)
        del messages, replies
        arrays = arrays if new_arrays is None else new_arrays
        empty_rounds = empty_rounds + 1 if new_arrays is None else 0
        # With no round left to try, an empty one must not pass for a trained model either.
        patience = min(_MOST_EMPTY_ROUNDS, rounds.stop - 1)
        failure = _failure(number, strategy._outcomes, empty_rounds, patience)
        evaluation = None
        if not failure and is_evaluated(number):
            config = evaluate_config or ConfigRecord()
            replies = Exchange(
                runtime, strategy.configure_evaluate(number, arrays, config, grid), timeout
            )
            evaluation = strategy.aggregate_evaluate(number, replies)
            del replies
        yield Round(
            number,
            arrays,
            train or MetricRecord(),
            evaluation or MetricRecord(),
            strategy._outcomes,
            runtime.take_traffic(),
            failure,
        )


def diverged(number: int, symptom: str) -> str:
    return (
        f"training diverged in round {number}: {symptom}; "
        "lower the learning rate, or clip the gradients"
    )


def _failure(number: int, outcomes: Outcomes, empty_rounds: int, patience: int) -> str:
    if outcomes.overflow:
        return diverged(number, outcomes.overflow)
    cohort = [outcome for outcome in outcomes.train.values() if outcome.reason != BELOW_QUORUM]
    if outcomes.is_stalled:
        return (
            f"round {number} stayed below its quorum of {outcomes.quorum}, without --cid "
            f"{listing(outcome.cid for outcome in cohort)}; when they are back, or with a lower "
            "deployment.quorum or a longer deadline, go on with --resume"
        )
    # A lone client with NaN may only be a faulty one, so it gets the same patience as any fault.
    exhausted = empty_rounds >= patience
    everyone = len(cohort) == len(outcomes.train)
    if cohort and everyone and all(o.non_finite for o in cohort) and (len(cohort) > 1 or exhausted):
        return diverged(number, "every update holds NaN or has overflowed")
    if exhausted:
        example = "".join(f" (client {o.cid}: {o.reason})" for o in cohort[:1])
        span = f"rounds {number - empty_rounds + 1} to {number}" if patience > 1 else "the round"
        return f"{'no update' if everyone else 'too few updates'} could be used in {span}{example}"
    return ""
