"""Umbel's gRPC Grid: `serve ADDRESS ROUNDS FILE`, or `join ADDRESS CID`."""

import sys
import time

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict

from harness import echo


def serve(address: str, rounds: str, file: str) -> None:
    from umbel.server import FedAvg, GrpcGrid

    stamps: list[float] = []
    model = ArrayRecord({f"w{index}": Array(layer) for index, layer in enumerate(echo.layers())})
    with GrpcGrid(echo.CLIENTS, address) as grid:
        result = FedAvg(min_clients=echo.CLIENTS, evaluate_clients=False).start(
            grid, model, int(rounds), evaluate_fn=lambda *_: stamps.append(time.time())
        )
    uploads = [metrics["bytes_up"] for metrics in result.train_metrics_clientapp.values()]
    if min(uploads) < echo.CLIENTS * echo.MODEL_BYTES:
        raise RuntimeError("a round went without a client's model")
    echo.report(file, stamps[1:], (array.numpy() for array in result.arrays.values()))


def join(address: str, cid: str) -> None:
    from flwr.clientapp import ClientApp

    from umbel.client import connect

    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)

    connect(app, int(cid), address)


if __name__ == "__main__":
    {"serve": serve, "join": join}[sys.argv[1]](*sys.argv[2:])
