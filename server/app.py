"""Umbel's ServerApp, and running it over gRPC."""

import logging
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from umbel.common.datasets import load_data_set
from umbel.common.devices import resolve_devices
from umbel.common.flower_internals import RUN_ID, SERVER_NODE
from umbel.common.models import find_factory
from umbel.common.run_plan import RunPlan
from umbel.server.grpc_grid import GrpcGrid
from umbel.server.run import Run

log = logging.getLogger(__name__)


def server_app(run: Run, facts: dict[str, Any], show: bool) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run.execute(grid, facts, show)

    return app


def server_context() -> Context:
    return Context(RUN_ID, SERVER_NODE, {}, RecordDict(), {})


def prepare_run(plan: RunPlan, device: str) -> Run:
    experiment, devices = plan.experiment, resolve_devices(device)
    factory = find_factory(experiment.model, plan.code_folder)
    return Run(plan, load_data_set(experiment.data.source), factory, devices[0])


def serve(plan: RunPlan, address: str, insecure: bool, device: str) -> None:
    clients, rejoin_s = plan.experiment.partition.clients, plan.experiment.deployment.rejoin_s
    with (
        GrpcGrid(clients, address, insecure=insecure, rejoin_s=rejoin_s) as grid,
        prepare_run(plan, device) as run,
    ):
        if run.folder:
            grid.spool_in(run.folder.path)
        log.info("Listening on %s", grid.address)
        server_app(run, {"runtime": "grpc"}, show=True)(grid, server_context())
