"""The client's part of a technique. One is made for each job, and all its hooks are optional."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from umbel.common.protocol import named_tensors
from umbel.common.tasks.task import Task
from umbel.common.tensors.batch import Batch
from umbel.common.tensors.randomness import derive
from umbel.common.tensors.raw import Tensors
from umbel.common.tensors.storage import Tree, from_tree, to_tree
from umbel.common.training.assignment import Assignment, Upload
from umbel.common.training.batches import BatchPlan
from umbel.common.training.gradients import GradientRule, Objective
from umbel.common.training.part import Part, PartSpec

# Gives the examples from one place in a job's plan up to another.
Loader = Callable[[int, int], Batch]
# Takes a seed for dropout, and gives the loss and the sums of the examples' clipped gradients.
ClippedSums = Callable[[int], tuple[Tensor, Tensors]]


class ClientPart(Part):
    # Whether a batched cohort may run its hooks. Its `gradient` then calls `inner` once, and does
    # not read the batch; its steps draw no random numbers; and it leaves the objective as it is.
    is_batched: ClassVar[bool] = False

    def __init__(self, spec: PartSpec[Any], job: Assignment) -> None:
        super().__init__(spec, job.model.layout)
        self.job, self.cid, self.round = job, job.cid, job.position[0]
        self.model, self.weights = job.model.module, job.model.weights
        self.received: Tensors = {}
        self.sent: named_tensors.Encoded = {}

    # The hooks that docs/extending.md offers, in the order of their calls.

    def start(self) -> None:
        """The model holds the weights that the job starts from."""

    def objective(self, inner: Objective, model: nn.Module, batch: Batch) -> Tensor:
        """The loss to minimise."""
        return inner(model, batch)

    def gradient(self, inner: GradientRule, model: nn.Module, batch: Batch) -> Tensor:
        """Fill `.grad` of the weights, and return the batch's loss."""
        return inner(model, batch)

    def after_step(self) -> None: ...

    def after_epoch(self, number: int) -> None:
        """`number` counts from 1."""

    def finish(self) -> None:
        """The model holds the trained weights, which are sent after this."""

    # What they can use.

    @cached_property
    def state(self) -> dict[Any, Any]:
        """As the client's last job that the server accepted left it."""
        saved = self.job.download.state.get(self.record)
        return {} if saved is None else dict(from_tree(saved, self.job.model.device))

    @cached_property
    def start_weights(self) -> Tensor:
        """The shared weights that the job starts from, as a vector."""
        return self.job.start.weights.to(self.job.model.device, copy=True)

    @property
    def rates(self) -> list[float]:
        """The learning rate of each step taken so far."""
        return self.job.rates[: len(self.job.losses)]

    def vector(self) -> Tensor:
        """A copy of the shared weights as they stand."""
        return self.layout.snapshot(self.model.state_dict()).weights

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.job.model.task.loss(outputs, labels)

    def batches(self, size: int) -> Iterator[Batch]:
        """All of the client's training examples once, in order."""
        job, examples = self.job, self.job.examples()
        rows = torch.arange(len(job.rows), device=examples.labels.device)
        return (job.model.batch(examples, some) for some in rows.split(size))

    def send(self, name: str, tensor: Tensor) -> Tensor:
        """Add a tensor to the reply, and return it as the server will decode it."""
        codec = self.job.model.experiment.tensor_codec if name in self.compressed else None
        seed = derive(self.job.seed, f"upload {self.name} {name}")
        self.sent[name] = named_tensors.encode(tensor, codec, seed, self.layout)
        decoded = named_tensors.decode(self.sent[name], tensor, self.layout).to(tensor.device)
        # Such an error would grow from round to round, in a part that feeds it back.
        if codec and tensor.is_floating_point() and (decoded - tensor).norm() > tensor.norm():
            self.sent[name], decoded = (
                named_tensors.encode(tensor, None, seed),
                tensor.detach().clone(),
            )
        return decoded

    # The hooks that only Umbel's own techniques use.

    @classmethod
    def check_model(cls, settings: Any, model: nn.Module, task: Task, like: Batch) -> None:
        """Refuse, before the run, a model that the technique cannot train."""

    def plan(self, usual: Callable[[], BatchPlan]) -> BatchPlan:
        return usual()

    def load(self) -> None:
        """Before the job's start is loaded into the model, to train or to be scored."""

    def running(self) -> AbstractContextManager[None]:
        """Lasts for all of the job's steps."""
        return nullcontext()

    def cohort_gradient(
        self, clipped: ClippedSums, inner: GradientRule, model: nn.Module, batch: Batch
    ) -> Tensor:
        """`gradient` in a batched cohort. Under DP-SGD, `clipped` does the work of `inner`."""
        return self.gradient(inner, model, batch)

    def labels(self, true: Tensor) -> Tensor:
        """For a batched cohort, of a part that gives its job other `examples`: their labels."""
        return true

    def loader(self, usual: Loader) -> Loader:
        return usual

    def outgoing(self, model: Tensors) -> Tensors:
        """The trained entries that travel, before any codec or sum. Also after a batched job."""
        return model

    def pack(self, upload: Upload) -> Upload:
        return upload

    def save(self) -> Tree:
        """The entries of the client's state that this job changed."""
        return {self.record: to_tree(self.state, self.name)} if "state" in vars(self) else {}

    def personalise(self) -> bool:
        """After the model was scored on the client's data. True to have it scored again."""
        return False


class LinearTerm(ClientPart):
    """Adds `pull` (w - `anchor`) + `offset` to the gradient of the shared weights w.

    A batched cohort folds such terms into its step, and need not form any gradient for them.
    """

    is_batched = True

    def pull(self) -> float:
        return 0.0

    def anchor(self) -> Tensor:
        """Only a job that is never batched may have another."""
        return self.start_weights

    def offset(self) -> Tensor | None:
        return None

    def gradient(self, inner: GradientRule, model: nn.Module, batch: Batch) -> Tensor:
        loss, (anchors, offsets) = inner(model, batch), self._by_layer
        for name, offset in offsets.items():
            weight = self.weights[name]
            weight.grad = (
                offset.to(weight, copy=True) if weight.grad is None else weight.grad.add_(offset)
            )
        for name, anchor in anchors.items():
            if (gradient := self.weights[name].grad) is not None:
                gradient.add_(self.weights[name].detach() - anchor, alpha=self.pull())
        return loss

    @cached_property
    def _by_layer(self) -> tuple[Tensors, Tensors]:
        offset = self.offset()
        anchors = self.layers(self.anchor()) if self.pull() else {}
        return anchors, {} if offset is None else self.layers(offset)
