"""Training a group of prepared jobs with the kernels, each from its first step to its last.

One client's weights then stay in the processor's cache, where a stack of them would not.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from umbel.common.data.examples import Examples
from umbel.common.data.images.augmentation import moved
from umbel.common.errors import RunError
from umbel.common.tensors.devices import threads
from umbel.common.tensors.layout import Layout
from umbel.common.tensors.raw import Tensors
from umbel.common.training import trainer
from umbel.common.training.assignment import Trained
from umbel.common.training.job import Job
from umbel.simulation.batched.group_mean import SURELY_SOUND
from umbel.simulation.compiled.library import CannotCompileError, kernels
from umbel.simulation.compiled.network import Network, by_name, vector_of
from umbel.simulation.compiled.optimizer_state import optimizer_for, state_of
from umbel.simulation.compiled.structures import Optimizer

# About so many values of the inputs are made ready at a time.
_BLOCK_VALUES = 2**19


def train_compiled(
    network: Network, jobs: Sequence[Job], examples: Examples, shares: Tensor | None
) -> tuple[Iterable[Trained], Tensors | None]:
    """Each job's result. With `shares`, a sound mean model comes in place of their own."""
    try:
        kernels()
    except CannotCompileError as reason:  # On another machine than the one that chose them.
        raise RunError(f"{reason}; set simulation.compiled = false") from None
    layout, cores = jobs[0].model.layout, min(torch.get_num_threads(), len(jobs))
    in_turn = partial(_in_turn, network, jobs, examples, cores)
    if shares is None:
        return (_with_model(layout, *each) for each in in_turn()), None
    results, mean = [], torch.zeros(layout.size, dtype=layout.dtype)
    # Hooks cannot run twice, but a plain job is quicker to repeat than to keep.
    keeps = jobs[0].has_module_hooks
    with threads(1):
        for share, (trained, weights) in zip(shares.tolist(), in_turn(), strict=True):
            mean.add_(weights, alpha=share)
            results.append(_with_model(layout, trained, weights) if keeps else trained)
    # No member is much larger than the mean over its share.
    largest = float(mean.dot(mean)) / float(shares.min()) ** 2
    if largest + sum(abs(float(result.loss)) for result in results) < SURELY_SOUND:
        return results, layout.views(mean)
    return (results, None) if keeps else train_compiled(network, jobs, examples, None)


def _in_turn(
    network: Network, jobs: Sequence[Job], examples: Examples, cores: int
) -> Iterator[tuple[Trained, Tensor]]:
    """Each job's result without its model, and its shared weights."""
    has_hooks = jobs[0].has_module_hooks
    starts = [_started(job) if has_hooks else job.start.weights for job in jobs]
    with ThreadPoolExecutor(cores) as pool:
        # A data set that reads its rows late may not allow two readers.
        each = pool.map if cores > 1 and isinstance(examples.inputs, Tensor) else map
        found = each(partial(_stepped, network, examples), jobs, starts)
        for job, (optimizer, losses) in zip(jobs, found, strict=True):
            weights = optimizer.tensors["weights"]
            job.losses = list(losses) if job.parts else []
            if has_hooks:
                weights = _finished(job, weights)[: job.model.layout.size]
            yield Trained({}, _score(job, losses), state_of(job, optimizer), len(losses)), weights


def _with_model(layout: Layout, trained: Trained, weights: Tensor) -> Trained:
    return replace(trained, model=layout.views(weights))


def _started(job: Job) -> Tensor:
    job.load()
    trainer.call_seeded(job, "start")
    return vector_of(job.model)


def _finished(job: Job, weights: Tensor) -> Tensor:
    for name, trained in by_name(job.model, weights).items():
        job.model.weights[name].detach().copy_(trained)
    trainer.call_seeded(job, "finish")
    return vector_of(job.model)


def _stepped(
    network: Network, examples: Examples, job: Job, start: Tensor
) -> tuple[Optimizer, Tensor]:
    optimizer, sizes, local, losses = optimizer_for(job, start), job.sizes, job.model, []
    rows = job.rows.numpy()[job.plan.order.numpy()]
    for steps, places in _blocks(sizes, network.layers[0]["reads"]):
        batch = local.batch(examples, torch.from_numpy(rows[places]))
        if job.moves is not None:
            batch = local.task.augmented(batch, partial(moved, moves=job.moves[places]))
        batch = batch[0], job.labels(batch[1])
        losses.append(network.take_steps(optimizer, batch, sizes[steps], job.rates[steps]))
    return optimizer, torch.cat(losses) if len(losses) > 1 else losses[0]


def _blocks(sizes: list[int], width: int) -> Iterator[tuple[slice, slice]]:
    """Some steps at a time, and the places of their examples in the plan."""
    count, ends = max(_BLOCK_VALUES // (width * sizes[0]), 1), [0, *accumulate(sizes)]
    for first in range(0, len(sizes), count):
        last = min(first + count, len(sizes))
        yield slice(first, last), slice(ends[first], ends[last])


def _score(job: Job, losses: Tensor) -> Tensor:
    """As `job.mean` gives it, without a tensor for each step."""
    first = job.plan.scored_from(len(losses))
    sizes = job.plan.sizes[first : len(losses)]
    total = sum(map(operator.mul, losses.tolist()[first:], sizes))
    return torch.tensor(total / sum(sizes), dtype=losses.dtype)
