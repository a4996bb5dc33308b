"""Calling any ClientApp the way Flower's runtimes do."""

from flwr.app import Context, Error, Message, RecordDict, UserConfig

from umbel.common.errors import InputError, RunError
from umbel.common.flower_internals import APP_RAISED, RUN_ID
from umbel.common.jobs import CLIENT_ID


def client_context(cid: int, clients: int, run_config: UserConfig | None = None) -> Context:
    node_config: UserConfig = {CLIENT_ID: cid, "num-partitions": clients}
    return Context(RUN_ID, cid, node_config, RecordDict(), dict(run_config or {}))


def failure_reply(message: Message, error: Exception) -> Message:
    ours = isinstance(error, InputError | RunError)
    reason = str(error) if ours else f"{type(error).__name__}: {error}"
    return Message(Error(APP_RAISED, reason), reply_to=message)
