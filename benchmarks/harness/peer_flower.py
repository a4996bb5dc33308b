"""Flower's simulation on Ray. Start it with `runners.ray_environment`, or Ray leaves loopback."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from harness import peer_flower_client
from harness.task import Task


class GivenCohorts(FedAvg):
    """Flower draws its nodes as usual, and each is told whose examples to train on."""

    def __init__(self, task: Task) -> None:
        super().__init__(
            fraction_train=task.cohort / task.clients,
            fraction_evaluate=0.0,
            min_train_nodes=task.cohort,
            min_available_nodes=task.clients,
        )
        self._task = task
        self.round_ends: list[float] = []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message, job in zip(messages, self._task.jobs(server_round), strict=True):
            told = ConfigRecord({"folder": str(self._task.folder), "job": job})
            message.content = RecordDict({"arrays": arrays, "config": told})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        # Flower would go on without them, and look the faster for it.
        if sum(not reply.has_error() for reply in replies) != self._task.cohort:
            raise RuntimeError(f"clients failed in round {server_round}")
        averaged = super().aggregate_train(server_round, replies)
        self.round_ends.append(time.time())
        return averaged


def main(task: Task, cores: int) -> None:
    server = ServerApp()

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = GivenCohorts(task)
        result = strategy.start(grid, ArrayRecord(task.initial_weights()), task.rounds)
        weights = result.arrays.to_torch_state_dict()
        task.report("flower", strategy.round_ends, weights, f"actors: {cores}, threads: 1")

    # "local" never joins a running cluster. Ray asks a cloud's metadata service about any TPU.
    ray = {"address": "local", "num_cpus": cores, "num_gpus": 0, "resources": {"TPU": 0}}
    config = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, peer_flower_client.app, task.clients, backend_config=config)


if __name__ == "__main__":
    main(Task(Path(sys.argv[1])), int(sys.argv[2]))
