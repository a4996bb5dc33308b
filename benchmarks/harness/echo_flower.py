"""Flower's `start_server`: `serve ADDRESS ROUNDS FILE`, or `join ADDRESS CID`."""

import sys
import time
from typing import Any

from flwr.client import Client, start_client
from flwr.common import Code, FitIns, FitRes, Parameters, Status, bytes_to_ndarray, ndarray_to_bytes
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from harness import echo


class TimedFedAvg(FedAvg):
    def __init__(self) -> None:
        model = Parameters([ndarray_to_bytes(layer) for layer in echo.layers()], "numpy.ndarray")
        super().__init__(
            fraction_evaluate=0.0,
            min_fit_clients=echo.CLIENTS,
            min_available_clients=echo.CLIENTS,
            initial_parameters=model,
        )
        self.round_ends: list[float] = []

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        if len(results) != echo.CLIENTS:
            raise RuntimeError(f"a round went without a client's model: {failures}")
        self.model, metrics = super().aggregate_fit(server_round, results, failures)
        self.round_ends.append(time.time())
        return self.model, metrics


class Echo(Client):
    """Unlike a NumPyClient, it does not decode the arrays."""

    def fit(self, ins: FitIns) -> FitRes:
        return FitRes(Status(Code.OK, ""), ins.parameters, 1, {})


def serve(address: str, rounds: str, file: str) -> None:
    strategy = TimedFedAvg()
    start_server(server_address=address, config=ServerConfig(int(rounds)), strategy=strategy)
    echo.report(file, strategy.round_ends, map(bytes_to_ndarray, strategy.model.tensors))


def join(address: str, cid: str) -> None:
    start_client(server_address=address, client=Echo(), insecure=True)


if __name__ == "__main__":
    {"serve": serve, "join": join}[sys.argv[1]](*sys.argv[2:])
