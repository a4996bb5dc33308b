"""The keys of [data] that say how to read a table."""

from umbel.common.sections import Section


class TableKeys(Section):
    label: str | None = None
    drop: list[str] | None = None
    # A file of word vectors.
    vectors: str | None = None
