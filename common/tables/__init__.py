"""Tables as people save them, and their encoding as model inputs."""

from umbel.common.tables.agreement import agree, declared
from umbel.common.tables.features import describe, spans
from umbel.common.tables.inspection import ColumnSummary, TableSummary, inspect
from umbel.common.tables.source import open_source

__all__ = [
    "ColumnSummary",
    "TableSummary",
    "agree",
    "declared",
    "describe",
    "inspect",
    "open_source",
    "spans",
]
