"""Simulating an experiment."""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from umbel.common.config.timing import Instant
from umbel.common.data.data_set import DataSet
from umbel.common.data.formats.torch_sets import TorchSet
from umbel.common.data.loading import data_of
from umbel.common.data.shards import parts_in_memory
from umbel.common.data.site_data import SiteData, Subset
from umbel.common.errors import InputError
from umbel.common.launch.run_plan import RunPlan, going_live, plan_run, workers_change
from umbel.common.launch.saved_run import training_path
from umbel.common.models import Builder, ModelFactory, build_model, find_factory
from umbel.common.tasks.target import Kind
from umbel.common.tasks.task import Loss
from umbel.common.tensors.devices import resolve_devices
from umbel.common.tensors.randomness import generators_saved_once
from umbel.server.app import server_app, server_context
from umbel.server.run.data_agreement import settle_data, stored_encoding
from umbel.server.run.rows import METRICS_COLUMNS, TIME_COLUMN
from umbel.server.run.run import Run
from umbel.simulation.choose_path import on_virtual_clock, open_grid, warn_of_change
from umbel.simulation.client_setup import ClientSetup
from umbel.simulation.grids.local import LazyGrid

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


class SimulationResult(NamedTuple):
    model: nn.Module
    metrics: "pd.DataFrame"


def simulate(
    experiment: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    model: ModelFactory | None = None,
    loss: Loss | None = None,
    train_data: Any = None,
    test_data: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    accept_changed_data: bool = False,
    device: str | torch.device = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> SimulationResult:
    """Run an experiment, and return the trained model and a row of metrics for each round.

    `experiment` is a file, or a dict of the same shape; `changes` holds dotted keys, like `--set`.
    `model` is called as `model(input_shape, num_classes)`, in place of the experiment's.
    `loss` is called as `loss(outputs, labels)`, in place of the experiment's.
    `train_data` and `test_data` are torch Datasets of (input, label), or Hugging Face's, in place
    of its source.
    Without `out`, no run folder is written.
    """
    import pandas as pd

    source = Path(experiment) if isinstance(experiment, str | os.PathLike) else experiment
    changes = {**(changes or {}), **workers_change(workers)}
    objects = {"model": model, "loss": loss, "data": train_data}
    passed = tuple(name for name, given in objects.items() if given is not None)
    plan = plan_run(
        source, changes, None if out is None else Path(out), resume, passed, accept_changed_data
    )
    if out is None and plan.experiment.logging and plan.experiment.logging.packages:
        raise InputError("logging: the logs are kept in the run folder; give out")
    if train_data is None and test_data is not None:
        raise InputError("test_data needs train_data")
    if loss is not None and plan.experiment.train.class_weights:
        raise InputError("train.class_weights cannot apply to your own loss; weigh classes in it")
    if isinstance(model, nn.Module):
        raise InputError("model should build the module: pass a function of (input_shape, classes)")
    data = None if train_data is None else _given_data(plan, train_data, test_data)
    factory = model
    if model is not None and not plan.experiment.model.is_own_code:
        # The keys of [model] then belong to a built-in model, not to this one.
        def factory(input_shape: tuple[int, ...], num_classes: int, **_: Any) -> nn.Module:
            return model(input_shape, num_classes)

    run = run_simulation(plan, str(device), progress, factory, data, workers, loss)
    rows = run.history.rows
    names = [name for name in dict.fromkeys(chain(METRICS_COLUMNS, *rows)) if name != TIME_COLUMN]
    columns = {name: pd.to_numeric([row.get(name) for row in rows]) for name in names}
    return SimulationResult(run.model.eval(), pd.DataFrame(columns))


def _given_data(plan: RunPlan, train_data: Any, test_data: Any) -> DataSet:
    settings = plan.experiment.data
    is_named = isinstance(train_data, dict) and "train" in train_data
    sets = {**train_data} if is_named else {"train": train_data}
    sets |= {} if test_data is None else {"test": test_data}
    kind: Kind = "code"
    if shards := parts_in_memory(sets, "train_data", settings):
        kind, (whole, tested) = shards.kind, shards.train_and_test()
    else:
        whole = TorchSet(sets["train"], "train_data", settings)
        tested = TorchSet(sets["test"], "test_data", settings) if "test" in sets else None
    train = Subset.labelled(whole, kind, settings)
    test = None if tested is None else Subset.labelled(tested, kind, settings)
    return data_of(SiteData.of(kind, train, test, settings), settings, stored_encoding(plan))


def run_simulation(
    plan: RunPlan,
    device: str,
    show: bool,
    factory: ModelFactory | Builder | None = None,
    data: DataSet | None = None,
    workers: int | None = None,
    loss: Loss | None = None,
    open_grid: Callable[
        [ClientSetup, str, int | None, ExitStack], tuple[LazyGrid, str]
    ] = open_grid,
) -> Run:
    experiment, devices = plan.experiment, resolve_devices(device)
    is_still = isinstance(experiment.timing, Instant) and experiment.timing.stands_still
    if is_still and experiment.counts_steps and experiment.stop.time_s:
        raise InputError("stop.time_s: nothing takes virtual time in this run; set timing.speeds")
    factory = factory or find_factory(experiment.model, plan.code_folder)
    data = data or settle_data(plan, None)
    data.train()  # A damaged file should be found before there is a run folder.
    with generators_saved_once(), ExitStack() as stack:
        if (plan := stack.enter_context(going_live(plan))).live:
            plan.live.note(runtime="local")
        run = stack.enter_context(Run(plan, data, factory, devices[0], loss, is_simulated=True))
        if run.folder:
            state_folder = run.folder.client_state
        else:
            state_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="umbel-")))
        is_saving = experiment.personalisation and experiment.personalisation.save
        personal = run.folder.path / "personal" if run.folder and is_saving else None
        model = build_model(factory, experiment, data)
        setup = ClientSetup(
            run.problem.loaded(), model, run.briefing.frozen, state_folder, personal
        )
        grid, path = open_grid(setup, device, workers, stack)
        log.info("Clients train %s", path)
        if run.folder and run.rounds_done:
            warn_of_change(training_path(run.folder.path), path)
        app = server_app(run, {"runtime": "local", "path": path}, show)
        app(on_virtual_clock(grid, setup), server_context())
    return run
