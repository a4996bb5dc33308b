"""Umbel's ServerApp, and running it over gRPC or on Flower's own runtimes."""

import logging
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from umbel.common.datasets import load_data_set
from umbel.common.devices import resolve_devices
from umbel.common.flower_internals import RUN_ID, SERVER_NODE, is_simulation
from umbel.common.models import find_factory
from umbel.common.run_plan import RunPlan
from umbel.server.flower_grid import FlowerGrid
from umbel.server.grpc_grid import GrpcGrid
from umbel.server.roll_call import brief_again, find_clients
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


def serve_on_flower(plan: RunPlan, grid: Grid, device: str, wait_s: float) -> None:
    """Run on the Grid that Flower gives a ServerApp."""
    nodes = find_clients(grid, plan, wait_s)
    with prepare_run(plan, device) as run:
        if run.rounds_done:
            brief_again(grid, nodes, run.briefing, wait_s)
        runtime = "flower-simulation" if is_simulation(grid) else "flower-deployment"
        run.execute(FlowerGrid(grid, nodes), {"runtime": runtime}, show=True)
