"""Running one simulator on one workload."""

import json
import site
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from safetensors.torch import load_file

from harness import umbel_command
from harness.processes import CORES, FOR_PEERS, Child, module, wait
from harness.task import Task, Weights, load_weights
from harness.timing import warm_median
from harness.workloads import Workload

DEFAULT_RUNNERS = ("umbel", "flower", "pfl", "loop", "grpcio")
RUNNERS = (*DEFAULT_RUNNERS, "umbel-stacked", "umbel-ordinary", "pfl-threads")
_NEEDS = {
    "flower": ("ray", "pip install 'flwr[simulation]>=1.42,<1.43'"),
    "pfl": ("pfl", "pip install 'pfl==0.6.*'"),
}


@dataclass(frozen=True)
class Measurement:
    round_s: float
    launch_s: float
    weights: Weights
    set_up: str


def install_command(runner: str) -> str | None:
    """None if the runner has what it needs."""
    package, command = _NEEDS.get(runner.partition("-")[0], ("torch", None))
    return None if find_spec(package) else command


def measure(runner: str, workload: Workload, task: Task) -> Measurement:
    if runner in umbel_command.OPTIONS:
        return _measure_umbel(runner, workload, task)
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child(command, FOR_PEERS | env))
            for command, env in _processes(runner, task)
        ]
        wait(*children)
    answer = json.loads((task.folder / f"{runner}.json").read_text())
    return Measurement(
        warm_median(answer["round_ends"]),
        answer["round_ends"][0] - children[0].launched,
        load_weights(task.folder / f"{runner}.npz"),
        answer["set_up"] + ", channels last" * task.is_channels_last,
    )


def ray_environment(home: Path) -> dict[str, str]:
    """Keeps Ray on loopback."""
    # Even with usage statistics off, Ray asks three clouds' metadata services where it runs,
    # unless it finds this file in the home folder.
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        # On Linux too, this makes Ray take 127.0.0.1, and not probe a public address for its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _measure_umbel(runner: str, workload: Workload, task: Task) -> Measurement:
    out = task.folder / runner
    with umbel_command.start(runner, workload, task.rounds, out) as child:
        wait(child)
    return Measurement(
        warm_median(umbel_command.round_ends(out, workload)),
        umbel_command.announced(child)[0] - child.launched,
        load_file(out / "model.safetensors"),
        " ".join(umbel_command.OPTIONS[runner]) or "defaults",
    )


def _processes(runner: str, task: Task) -> list[tuple[list[str], dict[str, str]]]:
    """The command and the environment of each process of a peer."""
    if runner == "loop":
        return [(module("peer_loop", task.folder), {})]
    if runner == "flower":
        env = ray_environment(task.folder / "home") | {"OMP_NUM_THREADS": "1"}
        return [(module("peer_flower", task.folder, CORES), env)]
    command, env = module("peer_pfl_start", task.folder, runner), {"PFL_PYTORCH_DEVICE": "cpu"}
    workers = 1 if runner == "pfl-threads" else min(CORES, task.cohort)
    if workers == 1:
        return [(command, env)]
    # pfl's own way to use several cores: workers share out the cohort, and sum over Gloo.
    env |= {
        # Only their number matters, as the workers meet through a file.
        "PFL_WORKER_ADDRESSES": ",".join(["127.0.0.1:0"] * workers),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": str(CORES // workers),
    }
    return [(command, env | {"PFL_WORKER_RANK": str(rank)}) for rank in range(workers)]
