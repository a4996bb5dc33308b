"""The local Grid, with its clients' work spread over a Ray cluster.

Clients' state stays in the head's run folder. It goes out with each group and comes back with the
replies, so no folder is shared, and a lost machine's groups are simply done again.
"""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from umbel.common.errors import RunError, one_line
from umbel.common.tensors.devices import resolve_devices
from umbel.common.util.files import make_folder, write_atomically
from umbel.simulation.choose_path import choose_path
from umbel.simulation.client_setup import ClientSetup
from umbel.simulation.cluster import remote
from umbel.simulation.cluster.machines import count_machines
from umbel.simulation.grids.local import LazyGrid
from umbel.simulation.host import Envelope

log = logging.getLogger(__name__)

# How often a group is tried again, after its process or its machine was lost.
_RETRIES = 3


def open_cluster_grid(
    setup: ClientSetup, device: str, workers: int | None, stack: ExitStack
) -> tuple[LazyGrid, str]:
    path, machines = choose_path(setup, resolve_devices(device), workers), count_machines()
    words = f"{path}, on {machines} machine{'s' * (machines > 1)}"
    return ClusterGrid(path.setup, device, path.size), words


class ClusterGrid(LazyGrid):
    def __init__(self, setup: ClientSetup, device: str, group_size: int) -> None:
        super().__init__(setup.experiment.partition.clients, group_size)
        self._folders = {remote.STATE: setup.state_folder, remote.PERSONAL: setup.personal_folder}
        self._shipment, self._machines = ray.put(remote.Shipment.of(setup)), count_machines()
        is_on_gpus = resolve_devices(device)[0].type == "cuda"
        self._device, self._threads = (
            "cuda" if is_on_gpus else "cpu",
            setup.experiment.train.threads,
        )
        needs: dict[str, Any] = {"num_cpus": self._threads, "num_gpus": int(is_on_gpus)}
        # Without `max_calls`, Ray would end a process with a GPU after each group.
        self._answer: Any = ray.remote(max_calls=0, max_retries=_RETRIES, **needs)(remote.answer)
        # For each message that is out: what its group will give.
        self._running: dict[int, Any] = {}

    def cancel(self, message_id: str) -> None:
        super().cancel(message_id)
        self._running.pop(int(message_id), None)

    def _work_on(self, message_id: int) -> list[Envelope]:
        if message_id in self._waiting:
            self._submit(message_id)
        # Enough to keep every core busy, and few enough that finished updates do not pile up.
        most = 2 * self._group_size * ray.cluster_resources().get("CPU", 0) / self._threads
        while self._waiting and len(self._running) < most:
            self._submit(next(iter(self._waiting)))
        if message_id not in self._running:
            return []
        try:
            found = ray.get(self._running[message_id])
        except RayError as error:
            cause = repr(getattr(error, "cause", None) or error)
            raise RunError(f"a process of the cluster failed: {one_line(cause)}") from None
        if isinstance(found, Exception):
            raise found
        self._keep(found)
        if self._machines != (machines := count_machines()):
            log.warning(
                "The cluster now has %d machines, where it had %d", machines, self._machines
            )
            self._machines = machines
        return [reply for reply in found.envelopes if self._running.pop(reply.raw.id, None)]

    def _submit(self, first: int) -> None:
        envelopes, root = self._take_group(first), self._folders[remote.STATE]
        assert root is not None
        files = {
            remote.STATE / path.relative_to(root): path.read_bytes()
            for envelope in envelopes
            for path in root.glob(f"*/client-{envelope.cid}/*")
        }
        group = self._answer.remote([self._shipment], self._device, envelopes, files)
        self._running |= {envelope.raw.id: group for envelope in envelopes}

    def _keep(self, answers: remote.Answers) -> None:
        """Before any reply is read, as on a real client."""
        for name, data in answers.written.items():
            make_folder((path := self._path(name)).parent)
            write_atomically(path, data)
        for name in answers.removed:
            self._path(name).unlink(missing_ok=True)

    def _path(self, name: Path) -> Path:
        folder = self._folders[Path(name.parts[0])]
        assert folder is not None
        return folder.joinpath(*name.parts[1:])
