"""Umbel's ServerApp, and running it over gRPC or on Flower's own runtimes."""

import logging
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from umbel.common.devices import resolve_devices
from umbel.common.flower_internals import RUN_ID, SERVER_NODE, is_simulation
from umbel.common.models import find_factory
from umbel.common.run_plan import RunPlan
from umbel.server.flower_grid import FlowerGrid
from umbel.server.grpc_grid import GrpcGrid
from umbel.server.roll_call import brief_again, find_clients
from umbel.server.run import Run
from umbel.server.runtime import Runtime
from umbel.server.survey import settle_data

log = logging.getLogger(__name__)


def server_app(run: Run, facts: dict[str, Any], show: bool) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run.execute(grid, facts, show)

    return app


def server_context() -> Context:
    return Context(RUN_ID, SERVER_NODE, {}, RecordDict(), {})


def prepare_run(plan: RunPlan, device: str, runtime: Runtime | None = None) -> Run:
    """`runtime` reaches clients that may have data of their own."""
    experiment, devices = plan.experiment, resolve_devices(device)
    factory = find_factory(experiment.model, plan.code_folder)
    return Run(plan, settle_data(plan, runtime), factory, devices[0])


def serve(plan: RunPlan, address: str, insecure: bool, device: str) -> None:
    clients, rejoin_s = plan.experiment.partition.clients, plan.experiment.deployment.rejoin_s
    with GrpcGrid(clients, address, insecure=insecure, rejoin_s=rejoin_s) as grid:
        log.info("Listening on %s", grid.address)
        with prepare_run(plan, device, grid) as run:
            if run.folder:
                grid.spool_in(run.folder.path)
            server_app(run, {"runtime": "grpc"}, show=True)(grid, server_context())


def serve_on_flower(plan: RunPlan, grid: Grid, device: str, wait_s: float) -> None:
    """Run on the Grid that Flower gives a ServerApp."""
    nodes = find_clients(grid, plan, wait_s)
    by_cid, simulated = FlowerGrid(grid, nodes), is_simulation(grid)
    with prepare_run(plan, device, None if simulated else by_cid) as run:
        if run.rounds_done:
            brief_again(grid, nodes, run.briefing, wait_s)
        runtime = "flower-simulation" if simulated else "flower-deployment"
        run.execute(by_cid, {"runtime": runtime}, show=True)
