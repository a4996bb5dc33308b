"""A run whose processes are killed at random moments, against an unbroken one."""

import random
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from harness.processes import BenchmarkError, Child, free_port, wait

CLIENTS = 3
_EXPERIMENT = """
rounds = {rounds}
partition.clients = {clients}
model.hidden = [64]
train = {{steps = 5, momentum = 0.9, lr = 0.01, keep_optimizer = true}}
strategy.name = "fedavgm"
strategy.server_momentum = 0.5
compression.up = {{codec = "topk", keep = 0.1, bits = 4}}
compression.down = {{codec = "qsgd", bits = 6, error_feedback = true}}
pruning = {{method = "feddip", sparsity = 0.8}}
deployment.quorum = 1.0
simulation.batched = false
"""


def command(module: str, *arguments: object) -> list[str]:
    code = f"from umbel.cli.{module} import app; app()"
    return [sys.executable, "-c", code, *map(str, arguments), "--device", "cpu"]


def run(kills: int, seed: int, folder: Path) -> str:
    rng, address, rounds = random.Random(seed), f"127.0.0.1:{free_port()}", 16 * kills
    (file := folder / "kills.toml").write_text(_EXPERIMENT.format(rounds=rounds, clients=CLIENTS))

    def start(who: int | str, out: Path) -> Child:
        if who == "server":
            arguments = (file, "--out", out, "--resume", "--address", address)
            return stack.enter_context(Child(command("flower_server", *arguments)))
        arguments = ("--cid", who, "--server", address, "--state", folder / "state", "--quiet")
        return stack.enter_context(Child(command("fl_client", *arguments)))

    everyone, victims = ["server", *range(CLIENTS)], Counter[bool]()
    with ExitStack() as stack:
        wait(*(start(who, folder / "unbroken") for who in everyone))
        running = {who: start(who, folder / "broken") for who in everyone}
        for _ in range(kills):
            _await_rounds(running["server"])
            time.sleep(rng.uniform(0, 0.1))
            victim = "server" if rng.random() < 0.5 else rng.randrange(CLIENTS)
            running[victim].process.kill()
            running[victim].process.wait()
            victims[victim == "server"] += 1
            running[victim] = start(victim, folder / "broken")
        wait(*running.values())
    models = [(folder / name / "model.safetensors").read_bytes() for name in ("unbroken", "broken")]
    if models[0] != models[1]:
        raise BenchmarkError("the broken run ended in another model")
    return (
        f"{victims[True]} kills of the server and {victims[False]} of clients in {rounds} rounds: "
        "the same bits as the unbroken run"
    )


def _await_rounds(server: Child) -> None:
    """Two more, as one may have been complete but for its line when a client was killed."""
    seen = len(server.lines)
    while sum(line.startswith("round") for _, line in server.lines[seen:]) < 2:
        if not server.is_running():
            raise BenchmarkError("the run ended before the last kill")
        time.sleep(0.002)
