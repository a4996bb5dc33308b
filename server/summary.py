"""What a run says as it starts and as it ends."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from umbel.common import strategy_schema
from umbel.common.problem import Problem
from umbel.server.progress import headline

log = logging.getLogger(__name__)


def announce(problem: Problem, weights: int, passed: Collection[str]) -> None:
    experiment, strategy = problem.experiment, problem.experiment.strategy
    source = "your data" if "data" in passed else Path(experiment.data.source).name
    clients = experiment.partition.clients
    pace = "a round"
    if isinstance(strategy, strategy_schema.Buffered):
        pace = f"at a time, and a buffer of {strategy.updates_per_round(clients)}"
    log.info(
        "Training %s (%s weights) on %s with %s: %d of %d clients %s",
        "your model" if "model" in passed else experiment.model.name,
        f"{weights:,}",
        "the sites' own data" if problem.data.encoding.from_sites else source,
        *(strategy.name, strategy.cohort_size(clients), clients, pace),
    )


def conclude(problem: Problem, last: Mapping[str, Any]) -> None:
    """`last` is the last row of metrics, as numbers or as read from the file."""
    parts = {"test": "test", "client": "on clients' own data,", "personal": "after adapting,"}
    scores = [
        f"{words} {', '.join(figures)}"
        for part, words in parts.items()
        if part != "client" or not problem.is_tested_at_sites
        if (figures := headline(last, part, problem.data.num_classes == 2))
    ]
    sent = [f"{decimal(int(last.get(f'bytes_{way}', 0)))} {way}" for way in ("up", "down")]
    when = (
        f", at {float(time):,.1f} s of virtual time" if (time := last.get("virtual_time")) else ""
    )
    log.info("Finished after round %s%s: %s", last.get("round", 0), when, ", ".join(scores + sent))
