"""What a model is trained to do. A task owns the batch: its labels, loss, sums and predictions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from umbel.common.config import Trait
from umbel.common.config.rules import Declared
from umbel.common.config.schema import Experiment
from umbel.common.config.traits import Claims
from umbel.common.errors import InputError, listing, suggest
from umbel.common.tasks.column import fold
from umbel.common.tasks.curves import Binning, Floats
from umbel.common.tasks.labels import Labels
from umbel.common.tasks.metrics import Metric
from umbel.common.tasks.output_range import OutputRanges
from umbel.common.tasks.plain_labels import PlainLabels
from umbel.common.tasks.target import Kind, Target
from umbel.common.tensors.batch import Batch, call, map_inputs, rows_of
from umbel.common.tensors.raw import Tensors

# Called with a batch's outputs and labels, and returns their mean loss.
Loss = Callable[[Any, Tensor], Tensor]
# Where transformers, torchvision and others put the output that is scored.
_MAIN_OUTPUTS = ("logits", "out", "output", "outputs")


class CompiledLoss(IntEnum):
    """The losses that the simulator's kernels know."""

    CROSS_ENTROPY, SQUARED_ERROR = range(2)


@dataclass(frozen=True)
class Task:
    """Subclass this, and write `losses`. Everything else is optional."""

    target: Target
    input_shape: tuple[int, ...] = ()
    experiment: Experiment = field(default_factory=Experiment)
    own_loss: Loss | None = None
    metrics: tuple[Metric, ...] = ()
    class_weights: Tensor | None = None
    ranges: OutputRanges = OutputRanges()  # noqa: RUF009  It cannot change.
    binning: Binning = "coarse"

    # Whether crops and flips move the labels with their images. None refuses them.
    labels_move: ClassVar[bool | None] = None
    reads: ClassVar[type[Labels]] = PlainLabels
    # Whether `train.class_weights` applies, and the names that `train.loss` may give.
    weighs_classes: ClassVar[bool] = False
    named_losses: ClassVar[tuple[str, ...]] = ()
    # Whether `umbel predict` saves each example's `mask`, in place of `columns`.
    gives_masks: ClassVar[bool] = False
    # Whether it continues prompts instead.
    continues_text: ClassVar[bool] = False
    # Batches are tallied together up to so many outputs. That is quicker, and a task that compares
    # examples sees only the pairs among these.
    tallied_together: ClassVar[int] = 2**16

    # The hooks that docs/tasks.md offers.

    def outputs(self, model: nn.Module, inputs: Any) -> Any:
        """What the other hooks get."""
        return main_output(call(model, inputs))

    def losses(self, outputs: Any, labels: Tensor) -> Tensor:
        """One for each example."""
        raise NotImplementedError

    def tally(self, outputs: Any, labels: Tensor) -> Tensors:
        """Sums over these examples, which are added up over batches and clients."""
        return {}

    def figures(self, tally: Tensors) -> dict[str, float]:
        return {}

    def predicted(self, outputs: Any) -> Tensor:
        """What a user wants to know, with a row for each example. An export traces it."""
        return torch.as_tensor(outputs)

    def columns(self, predicted: Tensor) -> Mapping[str, Tensor | Sequence[str]]:
        """What `umbel predict` writes."""
        values = predicted.reshape(len(predicted), -1).T
        names = self.output_names
        if len(names) != len(values):
            names = [f"prediction {index}" for index in range(len(values))]
        return dict(zip(names, values, strict=True))

    def strata(self, labels: Tensor) -> Tensor:
        """What partitions are skewed by: a class for each row, or a number to cut into ranges."""
        return labels if labels.ndim == 1 else torch.zeros(len(labels), dtype=torch.int64)

    @classmethod
    def rules_out(cls) -> Claims:
        yield from ()

    # What only Umbel's own tasks override.

    @property
    def goal(self) -> str:
        """Completes "The model cannot ..."."""
        return "do its task"

    @property
    def headline(self) -> tuple[str, ...] | None:
        """The figures worth a glance. None for all."""
        return None

    @property
    def output_names(self) -> list[str]:
        return self.target.classes or self.target.names or ["prediction"]

    @property
    def strata_names(self) -> list[str] | None:
        """None if they are numbers."""
        return None

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(self.target.shape or ())

    @property
    def gives_probabilities(self) -> bool:
        """Whether the model's outputs are taken for probabilities, and not for logits."""
        return False

    @property
    def has_threshold(self) -> bool:
        """Whether `evaluation.threshold` applies."""
        return False

    @property
    def has_stacked_loss(self) -> bool:
        """Without it, a batched cohort calls `loss` for each client, which is slower."""
        return False

    @property
    def compiled_loss(self) -> CompiledLoss | None:
        return None

    @classmethod
    def traits(cls) -> Declared:
        no_classes = Trait.CLASSES.because("the task has no single class for each example")
        return Declared("data.task", rules_out=[*cls.rules_out(), no_classes])

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        """The loss that trains."""
        if self.own_loss:
            return self.own_loss(outputs, labels)
        return self.losses(outputs, labels).mean()

    def weight(self, labels: Tensor) -> int:
        """How many terms `loss` is the mean of."""
        return len(labels)

    def piece(self, batch: Batch, rows: slice) -> Batch:
        """Some of a batch's rows. Texts shed the padding that only other rows need."""
        inputs, labels = rows_of(batch, rows)
        if self.experiment.base and isinstance(inputs, Mapping):
            longest = int(inputs["attention_mask"].sum(1).max())
            inputs = map_inputs(lambda values: values[:, :longest], inputs)
        return inputs, labels

    def figures_by_output(self, tally: Tensors) -> dict[str, Floats]:
        """For each of `output_names`, besides those that `curves` gives. NaN if not defined."""
        return {}

    def mask(self, predicted: Tensor, size: Sequence[int]) -> Tensor:
        """One example's, with sides of this size, in the values that the user's masks have."""
        raise NotImplementedError

    def truth(self, labels: Tensor) -> Tensor:
        """The labels in the units of `predicted`."""
        return labels

    def pixel_classes(self, outputs: Any) -> Tensor | None:
        """Where labels are masks: the predicted ones, in the same form, for the report to draw."""
        return None

    def made_up_labels(self, count: int) -> Tensor:
        """Valid labels to try a model on. The second differs from the others."""
        kind = torch.int64 if self.target.are_integers else torch.float32
        labels = torch.zeros(count, *self.label_shape, dtype=kind)
        labels[1:2] = 1
        return labels

    def are_valid(self, labels: Tensor) -> bool:
        """For labels from another machine, whose shape and type are right."""
        return bool(labels.isfinite().all())

    def fits(self, outputs: Any, count: int) -> bool:
        """Whether a model's outputs for so many examples have the right shape."""
        return True

    def check_reach(self, labels: Tensor, kind: Kind, is_resumed: bool) -> None:
        """Refuse a model whose last layer keeps its outputs from these labels."""

    def is_possible(self, tally: Tensors, rows: int) -> bool:
        """For a client's tally, whose shapes are right."""
        return True

    def optional_tallies(self) -> set[str]:
        """Those that clients of the first release do not send."""
        return set()

    def stacked_loss(
        self, outputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each example's share of the loss, and the gradient of that by its row of outputs.

        For any leading axes. The labels, shares and losses have a last axis of one.
        """
        raise NotImplementedError

    # What generic code calls.

    @property
    def is_built_in(self) -> bool:
        return self.reads is not PlainLabels

    @property
    def has_own_loss(self) -> bool:
        return self.own_loss is not None or not self.is_built_in

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Any, Tensor]:
        """The outputs and the mean loss. The user's loss gets all of a dict, to use any entry."""
        if self.own_loss:
            found = call(model, batch[0])
            return main_output(found), self.loss(found, batch[1])
        outputs = self.outputs(model, batch[0])
        return outputs, self.loss(outputs, batch[1])

    def augmented(self, batch: Batch, move: Callable[[Tensor], Tensor]) -> Batch:
        inputs, labels = batch
        if not self.labels_move:
            return move(inputs), labels
        return move(inputs), move(labels.reshape(len(labels), -1, *inputs.shape[2:])).view_as(
            labels
        )

    def rows_at_once(self, batch_size: int) -> int:
        """Fewer of masks, or with very many classes."""
        values = max(math.prod(self.label_shape), self.target.outputs)
        return max(min(batch_size, 2**19 // values), 1)

    def evaluating(self) -> Self:
        """For the outputs of a model in evaluation mode. Scores are never weighted by class."""
        ranges = self.ranges._replace(training=self.ranges.evaluation)
        return replace(self, ranges=ranges, class_weights=None)

    def on(self, device: torch.device) -> Self:
        weights = self.class_weights
        return self if weights is None else replace(self, class_weights=weights.to(device))

    def with_class_weights(self, counts: Callable[[], Tensor]) -> Self:
        """`counts` gives how often each output occurs, if the target does not say."""
        if (given := self.experiment.train.class_weights) is None:
            return self
        if not self.weighs_classes:
            raise InputError("train.class_weights: the label has no classes to weigh")
        if given == "balanced":
            found = torch.tensor(self.target.counts) if self.target.counts else counts()
            return replace(self, class_weights=self.balanced_weights(found))
        names = [fold(name) for name in self.output_names]
        weights = torch.ones(len(names))
        for name, weight in given.items():
            if fold(name) not in names:
                raise InputError(f"train.class_weights: no class '{name}'; {suggest(name, names)}")
            weights[names.index(fold(name))] = weight
        return replace(self, class_weights=weights)

    def balanced_weights(self, counts: Tensor) -> Tensor:
        return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))


def main_output(found: Any) -> Any:
    """Of a dict, the entry that is scored."""
    if not isinstance(found, Mapping):
        return found
    for name in found if len(found) == 1 else _MAIN_OUTPUTS:
        if name in found:
            return found[name]
    raise InputError(
        f"model: it returns a dict of {listing(found)}; name the entry to score "
        f"{' or '.join(_MAIN_OUTPUTS[:2])}"
    )
