"""Tables as people save them, and their encoding as model inputs."""

from umbel.common.spreadsheet import as_text
from umbel.common.tables.agreement import agree, declared
from umbel.common.tables.features import describe, spans
from umbel.common.tables.files import SUFFIXES, is_table
from umbel.common.tables.inspection import ColumnSummary, TableSummary, inspect
from umbel.common.tables.source import open_source

__all__ = [
    "SUFFIXES",
    "ColumnSummary",
    "TableSummary",
    "agree",
    "as_text",
    "declared",
    "describe",
    "inspect",
    "is_table",
    "open_source",
    "spans",
]
