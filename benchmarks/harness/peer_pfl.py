"""One worker of a pfl-research simulation. Its environment tells pfl about the others."""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.selector import get_framework_module
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from harness.task import Task, TrainingData


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict[str, Weighted]:
        # pfl always evaluates in its first round, so this is made to cost nothing.
        return {"examples": Weighted.from_unweighted(len(labels))}


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.round_ends.append(time.time())
        return False, Metrics()


def main(task: Task, runner: str) -> None:
    data, classifier, stopwatch = TrainingData(task), Classifier(task.model()), Stopwatch()
    model = PyTorchModel(classifier, task.optimizer, torch.optim.SGD(classifier.parameters(), 1.0))
    # pfl draws users far ahead, so the jobs must not run out. Given sizes, it balances its workers.
    jobs = itertools.cycle(range(len(task.sizes)))
    users = FederatedDataset(
        lambda job: Dataset(data.of_job(job)), lambda: next(jobs), dict(enumerate(task.sizes))
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=task.rounds,
            evaluation_frequency=task.rounds,
            train_cohort_size=task.cohort,
            val_cohort_size=None,
        ),
        SimulatedBackend(users, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_batch_size=task.batch_size, local_num_epochs=1, local_learning_rate=task.lr
        ),
        NNEvalHyperParams(local_batch_size=None),
        [stopwatch],
        send_metrics_to_platform=False,
    )
    workers = get_framework_module().distributed
    if workers.global_rank == 0:
        set_up = f"processes: {workers.world_size}, threads: {torch.get_num_threads()}"
        task.report(runner, stopwatch.round_ends, classifier.net.state_dict(), set_up)


if __name__ == "__main__":
    main(Task(Path(sys.argv[1])), sys.argv[2])
