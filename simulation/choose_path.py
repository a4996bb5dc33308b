"""The fixed rule for how an experiment's clients train: batched or not, and in which processes."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from umbel.common.config.schema import Experiment
from umbel.common.config.strategy import Asynchronous, Cut, Sequential
from umbel.common.techniques import client_parts
from umbel.common.techniques.example_gradients import ExampleGradients
from umbel.common.tensors.devices import CPU, in_turn, resolve_devices
from umbel.common.tensors.layout import Layout
from umbel.common.training.batches import batch_sizes, has_batch_norm
from umbel.common.training.device_speed import DeviceSpeeds
from umbel.server.grids.base import BaseGrid
from umbel.simulation.batched.own_steps import MOST_CLIENTS
from umbel.simulation.batched.program import Program
from umbel.simulation.batched.tracing import CannotBatchError, trace
from umbel.simulation.client_setup import ClientSetup
from umbel.simulation.compiled.library import CannotCompileError
from umbel.simulation.compiled.network import compiled_network
from umbel.simulation.grids.local import AheadGrid, HostGrid, LazyGrid
from umbel.simulation.grids.pool import PoolGrid
from umbel.simulation.grids.virtual_clock import VirtualGrid
from umbel.simulation.processes import can_fork

log = logging.getLogger(__name__)

_COMPILED = ", compiled"
# Multiply-adds of an example's convolutions, above which one client alone keeps a CPU core busy.
_MOST_CONVOLUTION_WORK = 40_000_000
# A group's most bytes of weights, multiply-adds a step (which bounds activations), and clients.
_CPU_GROUP, _ACCELERATOR_GROUP = (24 * 2**20, 2**32, 32), (2**30, 2**36, MOST_CLIENTS)


class TrainingPath(NamedTuple):
    # With any stacked form and network.
    setup: ClientSetup
    # How many clients go together.
    size: int
    # Why the next faster path is not taken.
    reason: str = ""

    def __str__(self) -> str:
        if self.setup.program is None:
            return f"on the ordinary loop ({self.reason})"
        way = _COMPILED if self.setup.network else f", stacked ({self.reason})"
        return f"as batched cohorts of {self.size}{way}"


def open_grid(
    setup: ClientSetup, device: str, workers: int | None, stack: ExitStack
) -> tuple[LazyGrid, str]:
    """The Grid, and words for the path that it takes."""
    experiment, devices = setup.experiment, resolve_devices(device)
    clients, cores = experiment.partition.clients, experiment.simulation.threads
    setup, size, _ = path = choose_path(setup, devices, workers)
    processes = min(_processes(experiment, workers), -(-experiment.cohort_size // size))
    # Only now, as tracing has run autograd.
    fork = processes > 1 and can_fork(devices[0])
    if processes > 1 and (fork or workers):
        places = [resolve_devices(own) for own in in_turn(device, processes)]
        pool = stack.enter_context(PoolGrid(setup, places, fork, size))
        return pool, f"{path}, in {processes} processes"
    # Without forking a process starts slowly, and needs a model that can be pickled.
    path = path._replace(size=_group_size(setup, devices[0], 1))
    is_ahead = setup.program is not None and isinstance(experiment.strategy, Asynchronous)
    grid = (AheadGrid if is_ahead else HostGrid)(setup.host(devices, cores), clients, path.size)
    return grid, f"{path}, in this process"


def choose_path(
    setup: ClientSetup, devices: list[torch.device], workers: int | None
) -> TrainingPath:
    reason = ""
    try:
        setup = replace(setup, program=(program := batched_program(setup, devices)))
        network = compiled_network(setup.problem, setup.model, program, devices[0])
        setup = replace(setup, network=network)
    except (CannotBatchError, CannotCompileError) as error:
        reason = str(error)
    processes = _processes(setup.experiment, workers)
    return TrainingPath(setup, _group_size(setup, devices[0], processes), reason)


def warn_of_change(before: str, now: str) -> None:
    """Of a resumed run's path. The kernels depend on the machine, and not only on the file."""
    if (_COMPILED in before) != (_COMPILED in now):
        log.warning("Until now they trained %s, so the last bits will differ", before)


def needs_one_process(experiment: Experiment) -> bool:
    """These keep something in a client's memory from one message to the next, or wait for each."""
    return isinstance(experiment.strategy, Asynchronous | Cut) or bool(
        experiment.secure_aggregation
    )


def _processes(experiment: Experiment, workers: int | None) -> int:
    fitting = max(experiment.simulation.threads // experiment.train.threads, 1)
    return 1 if needs_one_process(experiment) else min(workers or fitting, experiment.cohort_size)


def _group_size(setup: ClientSetup, device: torch.device, processes: int) -> int:
    if setup.program is None:
        return 1
    together = setup.experiment.strategy.updates_per_round(setup.experiment.partition.clients)
    return group_size(together, processes, _largest_group(setup, setup.program, device))


def on_virtual_clock(grid: LazyGrid, setup: ClientSetup) -> BaseGrid:
    experiment, partition = setup.experiment, setup.problem.partition
    if not experiment.counts_steps:
        return grid
    batch_norm = has_batch_norm(setup.model)

    @cache
    def steps_for(count: int) -> tuple[int, int]:
        batches, steps_per_epoch = batch_sizes(count, experiment.train, batch_norm)
        return len(batches), steps_per_epoch

    has_links = not isinstance(experiment.strategy, Sequential)
    return VirtualGrid(
        grid,
        DeviceSpeeds(experiment),
        lambda cid: steps_for(partition.training_count(experiment, cid)),
        has_links,
    )


def _largest_group(setup: ClientSetup, program: Program, device: torch.device) -> int:
    layout = Layout.of_module(setup.model)
    room, work, clients = _CPU_GROUP if device.type == "cpu" else _ACCELERATOR_GROUP
    step = max(program.convolution_work * setup.experiment.train.batch_size, 1)
    return max(min(room // (layout.size * layout.dtype.itemsize), work // step, clients), 1)


def group_size(cohort: int, processes: int, largest: int) -> int:
    """Equal groups, as large as allowed, and as many for each process."""
    groups = processes * -(-cohort // (largest * processes))
    return -(-cohort // groups)


def batched_program(setup: ClientSetup, devices: list[torch.device]) -> Program:
    """The model's stacked form. Raises CannotBatchError, with the reason, if it is not used."""
    experiment, layout = setup.experiment, Layout.of_module(setup.model)
    mixed_types = any(entry.dtype != layout.dtype for entry in layout.weights.values())
    examples = setup.problem.data.train()
    privacy, task = experiment.privacy_of("example"), setup.problem.task
    obstacles = {
        "simulation.batched is false": not experiment.simulation.batched,
        # Work that is done ahead and then given up would be charged to the budget.
        "private asynchronous jobs run one at a time": privacy
        and isinstance(experiment.strategy, Asynchronous),
        "the model is a transformer": experiment.base,
        "the model is cut in two": isinstance(experiment.strategy, Cut),
        **{
            f"{spec.name} is not batched": not spec.kind.is_batched
            for spec in client_parts(experiment, setup.problem.techniques)
        },
        # It might read the model's weights, for a penalty, and would get the wrong ones.
        "the loss is your own": task.has_own_loss,
        "the data set has dicts or a collate_fn": setup.problem.data.is_collated,
        "the data set has a random transform": examples.is_random,
        "mixed precision is not batched": experiment.train.precision != "float32",
        "pieces of batches are not batched": experiment.train.micro_batch
        or (privacy and privacy.chunk),
        "one client uses several devices": len(devices) > 1,
        "the model has frozen, tied or half-precision weights": layout.frozen
        or layout.tied
        or mixed_types,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise CannotBatchError(reason)
    sample = examples.batch(torch.arange(min(3, len(examples))), CPU, layout.dtype)
    if privacy and ExampleGradients.of(setup.model, task, lambda: sample).way.name != "layers":
        raise CannotBatchError("its examples' gradients cannot be taken layer by layer")
    most_work = _MOST_CONVOLUTION_WORK if devices[0].type == "cpu" else math.inf
    return trace(setup.model, sample[0], by_example=bool(privacy), most_work=most_work)
