"""Everything that Umbel needs from Flower beyond its public API."""

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["APP_RAISED", "NODE_UNAVAILABLE", "RUN_ID", "SERVER_NODE", "Run"]

RUN_ID = 1
SERVER_NODE = SUPERLINK_NODE_ID
APP_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE


def allow_messages() -> None:
    """Give the process the identity that `Message()` reads, unless a Flower runtime has."""
    for name, value in (("run_id", RUN_ID), ("node_id", SERVER_NODE), ("task_id", 1)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)


def set_message_id(message: Message, message_id: str) -> None:
    """Number a message that is being pushed, as Flower's own Grids do."""
    message.metadata.__dict__["_message_id"] = message_id
