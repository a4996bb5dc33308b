"""A Flower Grid whose nodes are calls of a ClientApp in this process."""

import logging
from collections.abc import Iterable

from flwr.app import Context, Message, UserConfig
from flwr.clientapp import ClientApp

from umbel.client.hosting import client_context, failure_reply
from umbel.common import wire
from umbel.common.errors import InputError, RunError
from umbel.server.base_grid import BaseGrid

log = logging.getLogger(__name__)


class LocalGrid(BaseGrid):
    """Runs any ClientApp as `clients` nodes.

    A message is handled only when its reply is asked for, so one update exists at a time. Messages
    are serialised as for gRPC, which keeps the two sides apart and gives the same byte counts.
    """

    def __init__(
        self, app: ClientApp, clients: int, *, run_config: UserConfig | None = None
    ) -> None:
        super().__init__(clients)
        self._app, self._run_config = app, run_config
        self._waiting: dict[str, tuple[int, wire.Parcel]] = {}
        self._contexts: dict[int, Context] = {}
        self._failures_seen: set[type[Exception]] = set()

    def get_node_ids(self) -> Iterable[int]:
        return self._cids

    def receive(self, message_id: str, deadline: float | None) -> Message | None:
        if message_id not in self._waiting:
            return None
        cid, parcel = self._waiting.pop(message_id)
        reply = self._answer(cid, parcel)
        self._traffic[cid].up += wire.wire_size(reply.start)
        return reply.open(cid, is_reply=True)

    def cancel(self, message_id: str) -> None:
        self._waiting.pop(message_id, None)

    def _post(self, cid: int, parcel: wire.Parcel) -> None:
        self._traffic[cid].down += wire.wire_size(parcel.start)
        self._waiting[str(parcel.id)] = cid, parcel

    def _answer(self, cid: int, parcel: wire.Parcel) -> wire.Parcel:
        message = parcel.open(cid, is_reply=False)
        context = self._contexts.get(cid) or client_context(cid, len(self._cids), self._run_config)
        try:
            return wire.pack(self._app(message, context), parcel.id)
        except (InputError, RunError):
            # Missing data or a full disk is the fault of this machine, not of one client.
            raise
        except Exception as error:
            if type(error) not in self._failures_seen:
                self._failures_seen.add(type(error))
                log.exception("Client %d failed at a job", cid)
            return wire.pack(failure_reply(message, error), parcel.id)
        finally:
            if context.state:
                self._contexts[cid] = context
