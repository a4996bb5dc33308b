"""Training a group of prepared jobs with the kernels, each from its first step to its last.

One client's weights then stay in the processor's cache, where a stack of them would not.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from umbel.common.data.examples import Examples
from umbel.common.data.images.augmentation import moved
from umbel.common.errors import RunError
from umbel.common.tensors.devices import threads
from umbel.common.tensors.raw import Tensors
from umbel.common.training import trainer
from umbel.common.training.assignment import Trained
from umbel.common.training.job import Job
from umbel.simulation.batched.group_mean import SURELY_SOUND
from umbel.simulation.compiled.library import CannotCompileError, kernels
from umbel.simulation.compiled.network import Network
from umbel.simulation.compiled.optimizer_state import by_name, optimizer_for, state_of
from umbel.simulation.compiled.structures import Optimizer

# About so many values of the inputs are made ready at a time.
_BLOCK_VALUES = 2**19


def train_compiled(
    network: Network, jobs: Sequence[Job], examples: Examples, shares: Tensor | None
) -> tuple[list[Trained], Tensors | None]:
    """Each job's result. With `shares`, a sound mean model comes in place of their own."""
    try:
        kernels()
    except CannotCompileError as reason:  # On another machine than the one that chose them.
        raise RunError(f"{reason}; set simulation.compiled = false") from None
    layout = jobs[0].model.layout
    has_hooks = any(jobs[0].using(hook) for hook in ("load", "start", "finish"))
    starts = [_started(job) if has_hooks else job.start.weights for job in jobs]
    results, mean = [], torch.zeros(layout.size, dtype=layout.dtype)
    with ExitStack() as stack:
        cores = min(torch.get_num_threads(), len(jobs))
        stack.enter_context(threads(1))
        # A data set that reads its rows late may not allow two readers.
        is_parallel = cores > 1 and isinstance(examples.inputs, Tensor)
        each = stack.enter_context(ThreadPoolExecutor(cores)).map if is_parallel else map
        found = each(partial(_stepped, network, examples), jobs, starts)
        for place, (job, (optimizer, losses)) in enumerate(zip(jobs, found, strict=True)):
            weights = optimizer.tensors["weights"]
            weights = _finished(job, weights, losses) if has_hooks else weights
            if shares is not None:
                mean.add_(weights[: layout.size], alpha=float(shares[place]))
            # Hooks cannot run twice, but a plain job is quicker to repeat than to keep.
            is_kept = shares is None or has_hooks
            model = layout.views(weights[: layout.size]) if is_kept else {}
            results.append(
                Trained(model, _score(job, losses), state_of(job, optimizer), len(losses))
            )
    if shares is None:
        return results, None
    # No member is much larger than the mean over its share.
    largest = float(mean.dot(mean)) / float(shares.min()) ** 2
    if largest + sum(abs(float(result.loss)) for result in results) < SURELY_SOUND:
        return results, layout.views(mean)
    return (results, None) if has_hooks else train_compiled(network, jobs, examples, None)


def _started(job: Job) -> Tensor:
    job.load()
    trainer.call_seeded(job, "start")
    return _vector(job)


def _finished(job: Job, weights: Tensor, losses: Tensor) -> Tensor:
    for name, trained in by_name(job, weights).items():
        job.model.weights[name].detach().copy_(trained)
    job.losses = list(losses)
    trainer.call_seeded(job, "finish")
    return _vector(job)


def _vector(job: Job) -> Tensor:
    return parameters_to_vector(job.model.weights.values()).detach()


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
    with np.errstate(all="ignore"):
        mean = np.dot(losses.numpy()[first:], sizes) / sum(sizes)
        return torch.from_numpy(np.array(mean, np.float32))
