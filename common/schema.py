"""Every key of the experiment file, with its type and default."""

import math
import os
import sys
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from umbel.common.compression_schema import Compression, FedDip, Pruning, SubFedAvg
from umbel.common.data_schema import SITES, Data, IidPartition, Partition
from umbel.common.durations import to_milestones, to_steps
from umbel.common.model_schema import Model
from umbel.common.own_code import is_code
from umbel.common.sections import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
    empty_table,
    key_error,
)


def _duration(text: str) -> str:
    to_steps(text, 1)
    return text


def _length(text: str) -> str:
    if to_steps(text, 1) == 0:
        raise ValueError("should be at least 1it")
    return text


def _milestones(text: str) -> str:
    to_milestones(text, 1)
    return text


Duration = Annotated[str, AfterValidator(_duration)]
Length = Annotated[str, AfterValidator(_length)]


class Train(Section):
    exclusive = ("epochs", "steps")

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count = 10
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Annotated[float, Field(ge=0, le=1e30)] = 0.05
    momentum: BelowOne = 0.0
    nesterov: bool = False
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = Field([0.9, 0.999])
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None
    keep_optimizer: bool = False
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    loss: str | None = None
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    augment: list[Literal["crop", "flip"]] | None = None

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _word_both_forms(cls, weights: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(weights)
        except ValidationError:
            raise ValueError(
                f'should be "balanced", or a table like {{yes = 5.0}}, not {weights!r}'
            ) from None

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss is not None and not is_code(self.loss):
            raise key_error("loss", f"should name a function, like my_model:loss, not {self.loss}")
        if self.loss and self.class_weights:
            raise key_error("class_weights", "cannot apply to your own loss; weigh classes in it")
        return self

    @model_validator(mode="before")
    @classmethod
    def _default_to_one_epoch(cls, table: Any) -> Any:
        return cls._with_first_choice(table, 1)

    @model_validator(mode="after")
    def _check_momentum(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise key_error("momentum", f"belongs to SGD; for {self.optimizer}, set betas")
        if self.nesterov and not self.momentum:
            raise key_error("nesterov", "needs SGD with a momentum above 0")
        return self


class Schedule(Section):
    chosen_by: ClassVar[str] = "name"
    name: str
    scope: Literal["run", "round"] = "run"
    warmup: Duration = "0it"
    round_decay: Share = 1.0


class ConstantSchedule(Schedule):
    name: Literal["constant"] = "constant"


class MilestoneSchedule(Schedule):
    name: Literal["milestones"] = "milestones"
    milestones: Annotated[str, AfterValidator(_milestones)]
    gamma: NonNegative = 0.1


class StepSchedule(Schedule):
    name: Literal["step"] = "step"
    period: Length = "30ep"
    gamma: NonNegative = 0.1


class PlateauSchedule(Schedule):
    name: Literal["plateau"] = "plateau"
    patience: Annotated[int, Field(ge=0)] = 10
    gamma: NonNegative = 0.1


class CosineSchedule(Schedule):
    name: Literal["cosine"] = "cosine"
    horizon: Length | None = None
    floor: BelowOne = 0.0
    arc: Positive | None = None


class Strategy(Section):
    chosen_by: ClassVar[str] = "name"
    exclusive = ("clients_per_round", "fraction")

    name: str
    clients_per_round: Count | None = None
    fraction: Share | None = None
    mu: NonNegative = 0.0

    def cohort_size(self, clients: int) -> int:
        """How many of the clients train in a round."""
        if self.fraction is not None:
            # 0.29 * 100 is 28.999... in floating point.
            return max(1, int(self.fraction * clients + 1e-9))
        return min(self.clients_per_round or clients, clients)


class Averaging(Strategy):
    weighting: Literal["examples", "uniform"] = "examples"


class FedAvg(Averaging):
    name: Literal["fedavg"] = "fedavg"


class FedProx(Averaging):
    name: Literal["fedprox"] = "fedprox"
    mu: NonNegative = 0.01


class FedAvgM(Averaging):
    name: Literal["fedavgm"] = "fedavgm"
    server_lr: Positive = 1.0
    server_momentum: BelowOne = 0.9


class Adaptive(Averaging):
    server_lr: Positive = 0.01
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.99
    tau: Positive = 1e-3


class FedAdam(Adaptive):
    name: Literal["fedadam"] = "fedadam"


class FedYogi(Adaptive):
    name: Literal["fedyogi"] = "fedyogi"


class Median(Strategy):
    name: Literal["median"] = "median"


class TrimmedMean(Strategy):
    name: Literal["trimmed-mean"] = "trimmed-mean"
    trim: Annotated[float, Field(ge=0, lt=0.5)] = 0.2


class Evaluation(Section):
    every: Count = 1
    clients: bool = False
    train: bool = False
    batch_size: Count = 500


def _usable_cores() -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        return int(limit)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Stacked products are too small to keep more threads busy.
    return min(cores, 8)


class Simulation(Section):
    batched: bool = True
    threads: Annotated[int, Field(ge=1, le=1024)] = Field(default_factory=_usable_cores)


class Checkpoint(Section):
    every: Count = 1


class Deployment(Section):
    quorum: int | float = 0.5
    quorum_wait_s: NonNegative = 600.0
    deadline_s: Positive = 86_400.0
    stall_s: Annotated[float, Field(ge=10)] = 3600.0
    join_s: NonNegative = 3600.0
    rejoin_s: NonNegative = 120.0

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


class Experiment(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    rounds: Count = 20
    data: Data = empty_table()
    partition: Annotated[SerializeAsAny[Partition], BeforeValidator(Partition.pick)] = empty_table()
    model: Model = empty_table()
    train: Train = empty_table()
    schedule: Annotated[SerializeAsAny[Schedule], BeforeValidator(Schedule.pick)] = empty_table()
    strategy: Annotated[SerializeAsAny[Strategy], BeforeValidator(Strategy.pick)] = empty_table()
    compression: Compression = empty_table()
    pruning: Annotated[SerializeAsAny[Pruning], BeforeValidator(Pruning.pick)] = empty_table()
    evaluation: Evaluation = empty_table()
    simulation: Simulation = empty_table()
    checkpoint: Checkpoint = empty_table()
    deployment: Deployment = empty_table()

    @model_validator(mode="before")
    @classmethod
    def _score_own_networks(cls, table: Any) -> Any:
        """Sub-FedAvg's result is the clients' own networks, so by default they are evaluated."""
        match table:
            case {"pruning": {"method": "sub-fedavg"}} if isinstance(
                table.get("evaluation", {}), dict
            ):
                return {**table, "evaluation": {"clients": True, **table.get("evaluation", {})}}
        return table

    @model_validator(mode="before")
    @classmethod
    def _count_sites(cls, table: Any) -> Any:
        match table:
            case {"data": {"sites": [_, *_] as sites}} if isinstance(
                table.get("partition", {}), dict
            ):
                return {**table, "partition": {"clients": len(sites), **table.get("partition", {})}}
        return table

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        data, clients = self.data, self.partition.clients
        if data.sites is not None and len(data.sites) != clients:
            raise key_error(
                "partition.clients", f"is {clients}, but data.sites lists {len(data.sites)} files"
            )
        if data.source == SITES and not isinstance(self.partition, IidPartition):
            raise key_error("partition.scheme", "needs one data.source; sites keep their own rows")
        if data.declared and self.train.class_weights == "balanced":
            raise key_error(
                "train.class_weights",
                "under data.declared, sites report no counts to balance; give a table of weights",
            )
        return self

    @property
    def has_own_code(self) -> bool:
        named = (self.data.source, self.data.test or "", *(self.data.sites or ()))
        return self.model.is_own_code or bool(self.train.loss) or any(map(is_code, named))

    @model_validator(mode="after")
    def _check_pruning(self) -> Self:
        pruning = self.pruning
        if isinstance(pruning, FedDip) and (pruning.end_round or 0) > self.rounds:
            raise key_error("pruning.end_round", f"comes after the last round, {self.rounds}")
        if isinstance(pruning, SubFedAvg) and (self.train.epochs or 0) < 2:
            raise key_error(
                "train.epochs",
                "sub-fedavg needs at least 2, as it compares masks from the first and the last",
            )
        if isinstance(pruning, SubFedAvg) and not isinstance(self.strategy, Averaging):
            raise key_error(
                "strategy.name",
                f"{self.strategy.name} needs every client's value for each weight, "
                "and under sub-fedavg each client keeps other weights; use fedavg",
            )
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        wanted, clients = self.strategy.clients_per_round, self.partition.clients
        if wanted is not None and wanted > clients:
            raise key_error(
                "strategy.clients_per_round",
                f"{wanted} is more than partition.clients, which is {clients}",
            )
        if self.deployment.quorum_of(cohort := self.strategy.cohort_size(clients)) > cohort:
            raise key_error("deployment.quorum", f"is more than the {cohort} clients of a round")
        return self

    def table(self) -> dict[str, Any]:
        """The experiment as plain values, with every default filled in."""
        return self.model_dump(exclude_none=True)
