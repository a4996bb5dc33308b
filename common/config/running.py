"""The keys of [evaluation], [simulation], [attack], [checkpoint] and [deployment]."""

import math
import os
import sys
from statistics import NormalDist
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    field_validator,
)

from umbel.common.config.sections import (
    BOTH_UNITS,
    Code,
    Count,
    Factor,
    Fraction,
    NonNegative,
    Positive,
    Section,
)
from umbel.common.config.traits import Claims, Trait


class Evaluation(Section):
    every: Count = 1
    every_s: Positive | None = None
    clients: bool = False
    train: bool = False
    batch_size: Count = 500
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    metrics: list[Code] | None = None
    samples: Annotated[int, Field(ge=0, le=50)] | None = None

    def needs(self) -> Claims:
        for key in ("clients", "train"):
            if getattr(self, key):
                yield Trait.WHOLE_MODEL.because("clients score it", key)
                yield Trait.CLIENT_SCORES.because("clients score the model; use data.test", key)
        if self.train:
            yield Trait.LABELS.because("", "train")


def usable_cores() -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        return int(limit)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _default_threads() -> int:
    # Stacked products are too small to keep more than 8 threads busy, unless the user says so.
    return usable_cores() if "OMP_NUM_THREADS" in os.environ else min(usable_cores(), 8)


class Simulation(Section):
    batched: bool = True
    compiled: bool = True
    threads: Annotated[int, Field(ge=1, le=1024)] = Field(default_factory=_default_threads)


class Attack(Section):
    private_for = BOTH_UNITS

    kind: Literal["label-flip", "sign-flip", "noise", "alie"] = "sign-flip"
    share: Fraction = 0.2
    scale: Factor | None = None

    def needs(self) -> Claims:
        yield Trait.SIMULATED.because("it makes some of them faulty")
        yield Trait.WHOLE_MODEL.because("they send false updates of it")
        if self.kind == "label-flip":
            for trait in (Trait.CLASSES, Trait.LABELS):
                yield trait.because("it swaps them", "kind")
        if self.kind == "alie":
            for trait in (Trait.ONE_START, Trait.SAME_WEIGHTS, Trait.CLIENT_EFFECTS):
                yield trait.because("its clients pool a round's updates", "kind")
            yield Trait.EXACT_UPLOADS.because("its updates would not pass through it", "kind")

    def count_of(self, clients: int) -> int:
        # 0.29 * 100 is 28.999... in floating point.
        return int(self.share * clients + 1e-9)

    def scale_in(self, cohort: int) -> float:
        """By default 1, or ALIE's z for rounds of so many clients: 0 where there is none."""
        if self.scale is not None or self.kind != "alie":
            return 1.0 if self.scale is None else self.scale
        faulty = self.count_of(cohort)
        # For a majority, so many of the honest must lie further from the mean than the faulty do.
        honest, further = cohort - faulty, cohort // 2 + 1 - faulty
        return NormalDist().inv_cdf(1 - further / honest) if 0 < 2 * further < honest else 0.0

    def if_kind(self, kind: str) -> "Attack | None":
        return self if self.share and self.kind == kind else None


class Checkpoint(Section):
    every: Count = 1
    keep_rounds: Count | None = None

    def needs(self) -> Claims:
        if self.keep_rounds:
            yield Trait.WHOLE_MODEL.because("it keeps their models", "keep_rounds")
            yield Trait.EACH_UPDATE.because("it keeps them", "keep_rounds")
            yield Trait.SYNCHRONOUS.because("it keeps the updates of one round", "keep_rounds")


class Deployment(Section):
    quorum: int | float = 0.5
    quorum_wait_s: NonNegative = 600.0
    deadline_s: Positive = 86_400.0
    stall_s: Annotated[float, Field(ge=10)] = 3600.0
    join_s: NonNegative = 3600.0
    rejoin_s: NonNegative = 120.0
    send_base: bool | None = None

    def quorum_of(self, cohort: int) -> int:
        is_share = isinstance(self.quorum, float)
        return max(math.ceil(self.quorum * cohort - 1e-9), 1) if is_share else int(self.quorum)

    @field_validator("quorum", mode="before")
    @classmethod
    def _check_quorum(cls, quorum: Any) -> Any:
        if not (type(quorum) is int and quorum > 0) and not (
            type(quorum) is float and 0 < quorum <= 1
        ):
            raise ValueError(f"should be a count like 3, or a share like 0.5, not {quorum!r}")
        return quorum
