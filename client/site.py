"""A client's machine: what it permits, and the worker that it builds from the server's briefing."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from flwr.app import RecordDict

from umbel.client.state import StateStore
from umbel.client.worker import Worker
from umbel.common import schema
from umbel.common.datasets import load_data_set
from umbel.common.errors import InputError
from umbel.common.jobs import Briefing, OutOfDateError, Ticket
from umbel.common.model_schema import Model
from umbel.common.models import build_model, find_factory
from umbel.common.partition import Partition

log = logging.getLogger(__name__)


class Site:
    def __init__(
        self,
        devices: Sequence[torch.device],
        store: StateStore,
        own: schema.Experiment | None = None,
        code_folder: Path = Path(),
        option: str = "--experiment",
    ) -> None:
        """`own` is the site's copy of the experiment, which permits the code that it names.

        `option` is how the site's owner gives that copy, for messages.
        """
        self.cancelled = threading.Event()
        self._devices, self._store = devices, store
        self._code_folder, self._option = code_folder, option
        self._own_model = own.model if own else None
        self._briefed: tuple[int, Worker] | None = None

    def worker(self, cid: int, content: RecordDict, earlier: Briefing | None = None) -> Worker:
        """The worker for a job, built anew only when the experiment has changed.

        `earlier` is the briefing in force, if it came to another process.
        """
        ticket, briefing = Ticket.read(content), Briefing.read(content)
        if self._briefed is None or self._briefed[0] != ticket.briefing:
            if (briefing := briefing or earlier) is None:
                raise OutOfDateError
            self._briefed = ticket.briefing, self._build(cid, briefing.experiment())
        if briefing is not None:
            self._briefed[1].set_frozen(briefing.frozen)
        return self._briefed[1]

    def _build(self, cid: int, experiment: schema.Experiment) -> Worker:
        self._check_permitted(experiment.model)
        data = load_data_set(experiment.data.source)
        model = build_model(find_factory(experiment.model, self._code_folder), experiment, data)
        partition = Partition(experiment, data)
        log.info(
            "Client %d holds %d examples of %s, and trains %s on %s",
            cid,
            partition.train.sizes[cid],
            experiment.data.source,
            experiment.model.name,
            ", ".join(map(str, self._devices)),
        )
        return Worker(
            experiment, data, partition, model, self._devices, self._store, self.cancelled
        )

    def _check_permitted(self, wanted: Model) -> None:
        own = self._own_model
        if wanted.is_own_code and own is None:
            raise InputError(
                f"the server asks for the model code {wanted.name!r}, and a client imports nothing "
                f"on a server's word; pass {self._option} with a file that names it"
            )
        # The arguments count too: the builder may well open a path that one of them names.
        if (
            wanted.is_own_code
            and own
            and (own.name, own.arguments) != (wanted.name, wanted.arguments)
        ):
            raise InputError(
                f"the server asks for the model {wanted.name!r} with {wanted.arguments}, "
                f"but {self._option} permits {own.name!r} with {own.arguments}"
            )
