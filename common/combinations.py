"""What cannot go together in one experiment, and why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from umbel.common.compression_schema import FedDip, SubFedAvg, TopK
from umbel.common.data_schema import SITES, IidPartition
from umbel.common.strategy_schema import Asynchronous, Averaging, Buffered, QuAFL, Sequential

if TYPE_CHECKING:
    from umbel.common.schema import Experiment

# Each key that is at fault, with the reason.
Problems = Iterator[tuple[str, str]]


def problems(experiment: "Experiment") -> Problems:
    for check in (_data, _sizes, _asynchrony, _pruning, _time):
        yield from check(experiment)


def _data(experiment: "Experiment") -> Problems:
    data, clients = experiment.data, experiment.partition.clients
    if data.source == SITES and isinstance(experiment.strategy, Sequential):
        yield "strategy.name", "sequential needs all rows in one data.source"
    if data.sites is not None and len(data.sites) != clients:
        yield "partition.clients", f"is {clients}, but data.sites lists {len(data.sites)} files"
    if data.source == SITES and not isinstance(experiment.partition, IidPartition):
        yield "partition.scheme", "needs one data.source; sites keep their own rows"
    if data.declared and experiment.train.class_weights == "balanced":
        yield (
            "train.class_weights",
            "under data.declared, sites report no counts to balance; give a table of weights",
        )


def _sizes(experiment: "Experiment") -> Problems:
    strategy, clients = experiment.strategy, experiment.partition.clients
    for key in ("clients_per_round", "concurrency"):
        if (wanted := getattr(strategy, key, None) or 0) > clients:
            yield f"strategy.{key}", f"{wanted} is more than partition.clients, which is {clients}"
    updates, cohort = strategy.updates_per_round(clients), strategy.cohort_size(clients)
    if isinstance(strategy, Buffered) and updates > cohort:
        yield "strategy.buffer", f"{updates} is more than the {cohort} clients that train at a time"
    if experiment.deployment.quorum_of(updates) > updates:
        yield "deployment.quorum", f"is more than the {updates} updates of a round"


def _asynchrony(experiment: "Experiment") -> Problems:
    strategy, timing, upload = experiment.strategy, experiment.timing, experiment.compression.up
    if not isinstance(strategy, Asynchronous):
        return
    if experiment.pruning.has_masks:
        yield (
            "pruning.method",
            f"masks change between rounds, and under {strategy.name} an update would arrive "
            "for a mask that no longer holds; use a synchronous strategy",
        )
    if experiment.data.source == SITES and not experiment.data.test and experiment.stop.accuracy:
        yield (
            "stop.accuracy",
            f"needs data.test, as under {strategy.name} clients score only the final model",
        )
    if isinstance(strategy, QuAFL) and not timing.wait_s + timing.interaction_s:
        yield "timing.wait_s", "quafl needs time between contacts, in which clients can train"
    if isinstance(strategy, QuAFL) and (isinstance(upload, TopK) or upload.error_feedback):
        yield (
            "compression.up",
            "quafl sends whole models, which top-k and error feedback would ruin; "
            "use lattice or qsgd",
        )


def _pruning(experiment: "Experiment") -> Problems:
    pruning, strategy = experiment.pruning, experiment.strategy
    if isinstance(pruning, FedDip) and (pruning.end_round or 0) > experiment.rounds:
        yield "pruning.end_round", f"comes after the last round, {experiment.rounds}"
    if isinstance(pruning, SubFedAvg) and (experiment.train.epochs or 0) < 2:
        yield (
            "train.epochs",
            "sub-fedavg needs at least 2, as it compares masks from the first and the last",
        )
    if isinstance(pruning, SubFedAvg) and not isinstance(strategy, Averaging):
        yield (
            "strategy.name",
            f"{strategy.name} needs every client's value for each weight, "
            "and under sub-fedavg each client keeps other weights; use fedavg",
        )


def _time(experiment: "Experiment") -> Problems:
    schedule, pruning = experiment.schedule, experiment.pruning
    if schedule.name == "time" and experiment.stop.time_s is None:
        yield "schedule.name", '"time" counts in shares of stop.time_s, so set that'
    if experiment.is_open_ended:
        if schedule.name == "cosine" and schedule.scope == "run" and not vars(schedule)["horizon"]:
            yield "schedule.horizon", "is needed, as the number of rounds is left open"
        if isinstance(pruning, FedDip) and pruning.prune and not pruning.end_round:
            yield "pruning.end_round", "is needed, as the number of rounds is left open"
