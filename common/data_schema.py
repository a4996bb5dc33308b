"""The keys of an experiment's [data] and [partition]."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from umbel.common.errors import suggest
from umbel.common.sections import Count, Positive, Section
from umbel.common.table_schema import TableKeys

DATA_SETS = ("digits", "mnist", "fashion-mnist")


class Data(TableKeys):
    source: str = "digits"
    train_examples: Count | None = None
    # For image folders: the height and width to bring all images to, and 1 for grey or 3 for RGB.
    image_size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    channels: Literal[1, 3] | None = None

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if source not in DATA_SETS:
            raise ValueError(f"'{source}' is not known; {suggest(source, DATA_SETS)}")
        return source


class Partition(Section):
    chosen_by: ClassVar[str] = "scheme"
    scheme: str
    clients: Count = 4


class IidPartition(Partition):
    scheme: Literal["iid"] = "iid"


class DirichletPartition(Partition):
    scheme: Literal["dirichlet"] = "dirichlet"
    alpha: Positive = 0.5
    min_examples: Count = 2


class ShardPartition(Partition):
    scheme: Literal["shards"] = "shards"
    shards_per_client: Count = 2
