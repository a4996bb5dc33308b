"""What a client remembers between jobs.

State is saved under the id of the job that produced it, before the reply leaves. The next job names
the one to go on from, so state advances only for updates that the server accepted.
"""

import logging
import os
from pathlib import Path

from umbel.common.errors import InputError, RunError
from umbel.common.jobs import OutOfDateError, Ticket
from umbel.common.storage import Tree, load_tree, save_tree

log = logging.getLogger(__name__)


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "umbel"


class StateStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def load(self, cid: int, ticket: Ticket) -> Tree:
        """The state after the last accepted job. Once the server knows it is lost, an empty one."""
        if not ticket.accepted:
            return {}
        path = self._path(cid, ticket, ticket.accepted)
        try:
            return load_tree(path)
        except InputError as error:
            if not ticket.attempt:
                raise OutOfDateError from None
            cause = error if path.exists() else f"{path} is missing"
            log.warning("Client %d goes on without its saved state: %s", cid, cause)
            return {}

    def save(self, cid: int, ticket: Ticket, state: Tree) -> None:
        path = self._path(cid, ticket, ticket.job)
        needed = {self._path(cid, ticket, job) for job in (ticket.accepted, ticket.durable)}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for outdated in set(path.parent.glob("*.safetensors")) - needed:
                outdated.unlink()
        except OSError as error:
            raise RunError(f"cannot keep state in {path.parent}: {error.strerror}") from None
        save_tree(path, state)

    def _path(self, cid: int, ticket: Ticket, job: int) -> Path:
        return self._root / f"run-{ticket.run:x}" / f"client-{cid}" / f"job-{job}.safetensors"
