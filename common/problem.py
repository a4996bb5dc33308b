"""An experiment with its data: all that either side needs besides the model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from umbel.common.data.data_set import DataSet
from umbel.common.errors import InputError
from umbel.common.own_code import find_function
from umbel.common.partition import Partition
from umbel.common.schema import Experiment
from umbel.common.task import Loss, Task


@dataclass(frozen=True)
class Problem:
    experiment: Experiment
    data: DataSet
    partition: Partition
    task: Task

    @classmethod
    def of(
        cls, experiment: Experiment, data: DataSet, code_folder: Path, loss: Loss | None = None
    ) -> Self:
        settings = experiment.train
        if loss is None and settings.loss:
            loss = find_function(settings.loss, code_folder, "train.loss")
        if settings.augment and len(data.input_shape) != 3:
            raise InputError(f"train.augment needs images, not inputs {list(data.input_shape)}")
        task = Task.of(settings, data, loss)
        if task.is_regression and experiment.pruning.method == "sub-fedavg":
            raise InputError("pruning.method: sub-fedavg gates on accuracy, so it needs classes")
        if task.is_regression and experiment.stop.accuracy:
            raise InputError("stop.accuracy: the label is a quantity, so there is no accuracy")
        return cls(experiment, data, Partition.of(experiment, data), task)

    @property
    def is_tested_at_sites(self) -> bool:
        """Whether the sites' own held-out rows are the only test set."""
        return self.data.encoding.from_sites and not self.experiment.data.test

    @property
    def is_scored_by_clients(self) -> bool:
        return self.experiment.evaluation.clients or self.is_tested_at_sites

    def loaded(self) -> Self:
        return replace(self, data=self.data.loaded())
