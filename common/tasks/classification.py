"""One class for each example, by cross-entropy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from umbel.common.config.rules import Declared
from umbel.common.tasks import curves
from umbel.common.tasks.output_range import LOG_PROBABILITIES, PROBABILITIES, safe_log
from umbel.common.tasks.single_label import SingleLabel
from umbel.common.tasks.task import CompiledLoss, Task
from umbel.common.tensors.raw import Tensors

# With more classes there is no confusion matrix, and only the likeliest's probability is written.
_MOST_CONFUSED, _MOST_PROBABILITIES = 100, 20


class Classification(Task):
    reads, labels_move, weighs_classes = SingleLabel, False, True

    def logits(self, outputs: Tensor) -> Tensor:
        """A model may give probabilities, and for two classes only the second's output."""
        if self.target.outputs == 2 and math.prod(outputs.shape[1:]) == 1:
            second = outputs.reshape(-1, 1)
            if self.ranges.training == LOG_PROBABILITIES:
                return torch.cat([safe_log(-second.expm1()), second], 1)
            if not self.gives_probabilities:
                return functional.pad(second, (1, 0))
            outputs = torch.cat([1 - second, second], 1)
        return safe_log(outputs) if self.gives_probabilities else outputs

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(outputs), labels, reduction="none")

    def loss(self, outputs: Any, labels: Tensor) -> Tensor:
        if self.own_loss:
            return self.own_loss(outputs, labels)
        if self.class_weights is None:
            return functional.cross_entropy(self.logits(outputs), labels)
        # Not divided by the batch's weights, which would cancel them at a site with one class.
        losses = self.losses(outputs, labels)
        return (losses * self.class_weights.to(losses)[labels]).mean()

    def tally(self, outputs: Tensor, labels: Tensor) -> Tensors:
        logits, classes = self.logits(outputs), self.target.outputs
        best = logits.topk(min(5, logits.shape[1])).indices
        hits = best == labels[:, None]
        found = {
            "totals": labels.bincount(minlength=classes),
            "hits": labels[hits[:, 0]].bincount(minlength=classes),
            "top5": hits.sum()[None],
        }
        if classes <= _MOST_CONFUSED:
            # A model may have spare outputs, and choosing one is in no column.
            cells = (labels * classes + best[:, 0])[best[:, 0] < classes]
            found["confusion"] = cells.bincount(minlength=classes**2).reshape(classes, classes)
        return found | self._probability_sums(logits.double().log_softmax(1), labels)

    def figures(self, tally: Tensors) -> dict[str, float]:
        totals, hits = tally["totals"].numpy(), tally["hits"].numpy()
        found = {"accuracy": float(hits.sum() / totals.sum())}
        if "top5" in tally:
            found["top5"] = int(tally["top5"]) / int(totals.sum())
        recalls = {"balanced_accuracy": curves.ratio(hits, totals)}
        return found | curves.mean_figures(recalls | curves.figures_by_label(tally))

    def predicted(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs)[:, : self.target.outputs].softmax(1)

    def columns(self, predicted: Tensor) -> Mapping[str, Tensor | Sequence[str]]:
        best, names = predicted.max(1), self.output_names
        chosen = best.indices
        if len(names) == 2 and (threshold := self.experiment.evaluation.threshold):
            chosen = (predicted[:, 1] >= threshold).long()
        chances = {"probability": best.values}
        if len(names) <= _MOST_PROBABILITIES:
            chances = {f"p({name})": own for name, own in zip(names, predicted.T, strict=True)}
        return {"prediction": [names[index] for index in chosen.tolist()], **chances}

    @property
    def goal(self) -> str:
        return f"score {self.target.outputs} classes"

    @property
    def headline(self) -> tuple[str, ...]:
        # With two classes, accuracy alone often says little.
        return ("accuracy", "balanced_accuracy", "auc")[: 3 if self.target.outputs == 2 else 1]

    @property
    def strata_names(self) -> list[str]:
        return self.output_names

    @property
    def gives_probabilities(self) -> bool:
        return self.ranges.training == PROBABILITIES

    @property
    def has_threshold(self) -> bool:
        return self.target.outputs == 2

    @property
    def has_stacked_loss(self) -> bool:
        return not self.gives_probabilities

    @property
    def compiled_loss(self) -> CompiledLoss | None:
        return CompiledLoss.CROSS_ENTROPY if self.has_stacked_loss else None

    @classmethod
    def traits(cls) -> Declared:
        return Declared("data.task")

    def made_up_labels(self, count: int) -> Tensor:
        return super().made_up_labels(count).long() * (self.target.outputs - 1)

    def are_valid(self, labels: Tensor) -> bool:
        return bool(((labels >= 0) & (labels < self.target.outputs)).all())

    def fits(self, outputs: Tensor, count: int) -> bool:
        shape = self.logits(outputs).shape
        return len(shape) == 2 and shape[0] == count and shape[1] >= self.target.outputs

    def is_possible(self, tally: Tensors, rows: int) -> bool:
        sums = {name: values.numpy() for name, values in tally.items()}
        totals, hits = sums["totals"], sums["hits"]
        checks = [totals.sum() == rows, (hits <= totals).all(), sums.get("top5", 0) <= rows]
        for name in sums.keys() & {"histogram", "decisions"}:
            negatives, positives = sums[name].sum(2).T
            checks += [(positives == totals[-len(positives) :]).all()]
            checks += [(negatives + positives == rows).all()]
        if "confusion" in sums:
            checks += [(sums["confusion"].sum(1) <= totals).all()]
            checks += [(sums["confusion"].diagonal() == hits).all()]
        return all(checks) and ("calibration" not in sums or sums["calibration"].sum() == rows)

    def optional_tallies(self) -> set[str]:
        detailed = {"confusion", "decisions", "calibration", "chances", "squared_errors"}
        return {"top5", "histogram", *detailed}

    def stacked_loss(
        self, outputs: Tensor, labels: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.class_weights is not None:
            shares = shares * self.class_weights.to(shares)[labels]
        logs = outputs.log_softmax(-1)
        losses = logs.gather(-1, labels).mul_(shares).neg_()
        # The probabilities, less one for the true class.
        return losses, logs.exp_().scatter_(-1, labels, -1, reduce="add").mul_(shares)

    def _probability_sums(self, log_chances: Tensor, labels: Tensor) -> Tensors:
        """Of two classes, for the second. Of more, calibration is that of the likeliest."""
        classes = self.target.outputs
        counted = torch.arange(classes == 2, classes)
        own, truth = log_chances[:, counted], (labels[:, None] == counted).to(torch.int8)
        # Above chance, so that a weak model's scores lie where the bins are narrow.
        odds = own - own.expm1().neg().log() + math.log(max(classes - 1, 1))
        chances = own.exp()
        found = {
            "histogram": curves.histogram(odds, truth, self.binning),
            "squared_errors": (chances - truth).square().sum()[None],
        }
        if classes == 2:
            threshold = self.experiment.evaluation.threshold or 0.5
            found["decisions"] = curves.decisions(chances, truth, threshold)
        likeliest = chances.max(1, keepdim=True)
        return found | curves.calibration(likeliest.values, truth.gather(1, likeliest.indices))
