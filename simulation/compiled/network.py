"""A model that the kernels can train, and the rule for when they do."""

import copy
from collections.abc import Sequence
from ctypes import byref, c_int64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from umbel.common.config.sections import MOST_FACTOR
from umbel.common.errors import OUT_OF_MEMORY, InputError, RunError, one_line
from umbel.common.tasks.task import CompiledLoss, Task
from umbel.common.techniques import client_parts
from umbel.common.tensors.batch import Batch
from umbel.common.tensors.devices import CPU
from umbel.common.tensors.randomness import seeded
from umbel.common.tensors.raw import Tensors
from umbel.common.training.client_part import ClientPart, LinearTerm
from umbel.common.training.local_model import LocalModel
from umbel.common.training.problem import Problem
from umbel.simulation.batched.program import Program
from umbel.simulation.compiled.layers import Fields, layers_of
from umbel.simulation.compiled.library import CannotCompileError, kernels
from umbel.simulation.compiled.structures import Layer, Optimizer, Steps

# Past these, the kernels gain little or nothing over torch. Convolutions gain at any batch.
_MOST_EXAMPLES, _MOST_WEIGHTS, _MOST_CONVOLUTION_WORK = 64, 2**20, 4_000_000
_HOOKS_OF_A_STEP = ("running", "gradient", "after_step", "after_epoch")


@dataclass(frozen=True)
class Network:
    layers: list[Fields]
    task: Task

    def take_steps(
        self, optimizer: Optimizer, batch: Batch, sizes: Sequence[int], rates: Sequence[float]
    ) -> Tensor:
        """`batch` holds all the steps' examples, one after another. Gives each step's loss."""
        (inputs, labels), loss = batch, self.task.compiled_loss
        # The kernels cannot check how far they may read.
        if (labels.numel(), inputs.numel()) != (n := sum(sizes), n * self.layers[0]["reads"]):
            raise RuntimeError("the examples have not all the same shape")
        steps = Steps(
            count=len(sizes),
            loss=loss,
            sizes=torch.from_numpy(np.array(sizes, np.int64)),
            rates=torch.from_numpy(np.minimum(rates, MOST_FACTOR, dtype=np.float64)),
            inputs=inputs.float(),
            labels=labels.long() if loss == CompiledLoss.CROSS_ENTROPY else labels.float(),
            class_weights=self._class_weights,
            losses=torch.empty(len(sizes), dtype=torch.float32),
        )
        if not kernels().train(
            self._table, c_int64(len(self.layers)), byref(optimizer), byref(steps)
        ):
            raise RunError(OUT_OF_MEMORY)
        return steps.tensors["losses"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.layers, self.task)

    @cached_property
    def _class_weights(self) -> Tensor | None:
        """A model may have spare outputs."""
        if (weights := self.task.class_weights) is None:
            return None
        return nn.functional.pad(weights.float(), (0, self.layers[-1]["outputs"] - len(weights)))

    @cached_property
    def _table(self) -> Any:
        layers = [Layer(**fields) for fields in self.layers]
        table: Any = (Layer * len(layers))(*layers)
        table.kept_alive = layers
        return table


def compiled_network(
    problem: Problem, model: nn.Module, program: Program, device: torch.device
) -> Network:
    """Raises CannotCompileError, with the reason, if the kernels are not used."""
    experiment, task = problem.experiment, problem.task
    obstacles = {
        "simulation.compiled is false": not experiment.simulation.compiled,
        "the kernels are for the CPU": device.type != "cpu",
        **{
            f"{spec.name} acts in each step": _acts_in_steps(spec.kind)
            for spec in client_parts(experiment, problem.techniques)
        },
        "there is no kernel for the task's loss": task.compiled_loss is None,
        "the batches are large": experiment.train.batch_size > _MOST_EXAMPLES
        and not program.convolution_work,
        "the model is large": program.convolution_work > _MOST_CONVOLUTION_WORK
        or sum(weight.numel() for weight in model.parameters()) > _MOST_WEIGHTS,
        "the model has buffers or unused weights": program.used != model.state_dict().keys(),
        "the weights are not float32": any(w.dtype != torch.float32 for w in model.parameters()),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise CannotCompileError(reason)
    try:
        return _checked_network(problem, copy.deepcopy(model), program)
    except (CannotCompileError, InputError):
        raise
    except Exception as error:
        raise CannotCompileError(f"the kernels cannot take it: {one_line(repr(error))}") from error


def _checked_network(problem: Problem, model: nn.Module, program: Program) -> Network:
    task, examples = problem.task, problem.data.train()
    local = LocalModel(problem.experiment, task, model, [CPU], problem.data.input_shape)
    network = Network(layers_of(program, local.weights), task)
    outputs, needed = network.layers[-1]["outputs"], task.target.outputs
    # Only classes may have spare outputs.
    if outputs < needed or (outputs > needed and task.compiled_loss != CompiledLoss.CROSS_ENTROPY):
        raise CannotCompileError("there is no kernel for the task's loss")
    if not _agrees(network, local, local.batch(examples, torch.arange(min(9, len(examples))))):
        raise CannotCompileError("the kernels give another loss or gradient")
    return network


def vector_of(local: LocalModel) -> Tensor:
    """A copy of the shared weights, and then of the client's own."""
    return torch.cat([weight.detach().reshape(-1) for weight in local.weights.values()])


def by_name(local: LocalModel, vector: Tensor) -> Tensors:
    """Views of such a vector."""
    weights = local.weights
    pieces = vector.split([weight.numel() for weight in weights.values()])
    return {name: piece.view_as(weights[name]) for name, piece in zip(weights, pieces, strict=True)}


def _acts_in_steps(kind: type[ClientPart]) -> bool:
    base = LinearTerm if issubclass(kind, LinearTerm) else ClientPart
    return any(getattr(kind, hook) is not getattr(base, hook) for hook in _HOOKS_OF_A_STEP)


def _agrees(network: Network, local: LocalModel, batch: Batch) -> bool:
    """With autograd, on one batch. The model is changed."""
    weights = list(local.weights.values())
    with seeded(0), torch.no_grad():
        # A layer that starts at zero would hide everything before it.
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=0.01)
    vector = vector_of(local)
    # After one step, the momentum is the gradient.
    optimizer = Optimizer(weights=vector, first=(gradient := torch.zeros_like(vector)))
    loss = network.take_steps(optimizer, batch, [len(batch[1])], [0.0])[0]
    _, expected = network.task.forward(local.module.train(), batch)
    found = (loss, *by_name(local, gradient).values())
    return all(
        (own - true).norm() <= 1e-2 * true.norm() + 1e-6
        for own, true in zip(
            found, (expected, *torch.autograd.grad(expected, weights)), strict=True
        )
    )
