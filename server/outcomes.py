"""What became of each client's job, and the round's figures that follow from that."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from umbel.server.validation import Report


@dataclass
class Outcome:
    cid: int
    report: Report | None = None
    # The global model's score on the client's training data.
    on_training_data: Report | None = None
    duration: float | None = None
    # Why the reply was not used. Empty if it was.
    reason: str = ""
    non_finite: bool = False


@dataclass
class Outcomes:
    """One round's."""

    train: dict[int, Outcome] = field(default_factory=dict)
    evaluate: dict[int, Outcome] = field(default_factory=dict)
    # Set when the combined model was not finite, and was dropped.
    overflow: str = ""


def weighted_means(reports: Iterable[Report | None]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    weights: defaultdict[str, int] = defaultdict(int)
    for report in filter(None, reports):
        for name, value in report.metrics.items():
            if report.examples and math.isfinite(value):
                sums[name] += value * report.examples
                weights[name] += report.examples
    return {name: sums[name] / weights[name] for name in sums}


def evaluation_figures(outcomes: Collection[Outcome]) -> dict[str, float]:
    reports = [outcome.report for outcome in outcomes if outcome.report and outcome.report.examples]
    figures = weighted_means(reports)
    for name, worst in (("client_loss", max), ("client_accuracy", min), ("client_top5", min)):
        if values := [report.metrics[name] for report in reports if name in report.metrics]:
            figures[f"worst_{name}"] = worst(values)
    return figures | weighted_means(outcome.on_training_data for outcome in outcomes)
