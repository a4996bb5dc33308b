"""Everything that Umbel needs from Flower beyond its public API."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.config import get_project_dir
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from umbel.common.util.deferred import Data, Deferred

__all__ = ["APP_RAISED", "NODE_UNAVAILABLE", "RUN_ID", "SERVER_NODE", "Run"]

RecordT = TypeVar("RecordT", ArrayRecord, ConfigRecord, MetricRecord, RecordDict)

T = TypeVar("T")

_DESCRIPTION = ("dtype", "shape", "stype")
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


def bundle_folder(grid: Grid) -> Path:
    """Where Flower has unpacked the app folder that `flwr run` sent."""
    run = grid.run
    return get_project_dir(run.fab_id, run.fab_version, run.fab_hash)


def is_simulation(grid: Grid) -> bool:
    """Whether this is the Grid of Flower's Ray simulation, and not of a SuperLink's SuperNodes."""
    return type(grid).__name__ == "InMemoryGrid"


def is_simulated_node() -> bool:
    """Whether this ClientApp runs in a Ray actor. No message can make a SuperNode believe so."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


def calling_privacy_wrapper() -> str | None:
    """The one of Flower's DP strategies that this call comes from. They leave no other trace."""
    wrappers = DifferentialPrivacyFixedClippingBase, DifferentialPrivacyAdaptiveBase
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((type(each).__name__ for each in callers if isinstance(each, wrappers)), None)


class _DeferredArray(Array):
    """Its data is made anew whenever it is asked for."""

    # Flower writes this into an object's header and id.
    __qualname__ = "Array"

    @property
    def data(self) -> bytes:
        return bytes(data_of(self))

    @data.setter
    def data(self, data: bytes) -> None:
        vars(self)["data"] = data

    def __eq__(self, other: object) -> bool:
        """Flower's own would find no Array of another class equal."""
        if not isinstance(other, Array):
            return NotImplemented
        same_data = data_of(self) is data_of(other) or self.data == other.data
        return same_data and all(getattr(self, k) == getattr(other, k) for k in _DESCRIPTION)

    def __reduce__(self) -> tuple[Any, ...]:
        return new_array, (self.dtype, self.shape, self.stype, self.data)


def new_array(dtype: str, shape: tuple[int, ...], stype: str, data: Data) -> Array:
    """`Array(...)` without its sorting out of overloads, which is half the cost of a message."""
    array = Array.__new__(_DeferredArray if isinstance(data, Deferred) else Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def data_of(array: Array) -> Data:
    """Without making it, if it is deferred."""
    data: Data = vars(array)["data"]
    return data


def copy_of(record: ArrayRecord) -> ArrayRecord:
    """It shares the data. Flower's own copy would make what is deferred."""
    arrays = {name: new_array(a.dtype, a.shape, a.stype, data_of(a)) for name, a in record.items()}
    return filled(ArrayRecord(), arrays)


def filled(record: RecordT, entries: dict[str, Any]) -> RecordT:
    """Fill a new record with entries known to be valid. Flower's checks cost 10 us an entry."""
    vars(record)["_data"] = entries
    return record


def read_once(record: ArrayRecord, against: object, read: Callable[[], T]) -> T:
    """The messages of a batched group share one record. What is read from it lives as long."""
    known: tuple[object, T] | None = vars(record).get("_umbel_read")
    if known is None or known[0] is not against:
        known = vars(record)["_umbel_read"] = against, read()
    return known[1]
