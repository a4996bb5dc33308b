"""A job's optimiser in the kernels' form, and its state in torch's."""

import torch
from torch import Tensor

from umbel.common.config.training import Train
from umbel.common.tensors.storage import Tree
from umbel.common.training.job import Job
from umbel.simulation.batched.folded_sgd import linear_terms
from umbel.simulation.batched.stacked_adam import EPSILON, MOMENTS
from umbel.simulation.compiled.network import by_name
from umbel.simulation.compiled.structures import Optimizer


def optimizer_for(job: Job, start: Tensor) -> Optimizer:
    """It steps a copy of `start`, which holds the shared weights and then the client's own."""
    settings, saved = job.model.experiment.train, job.download.state.get("optimizer", {})
    moments = {field: torch.zeros_like(start) for field in _moments(settings)}
    for field, key in _moments(settings).items() if saved else ():
        for name, own in by_name(job.model, moments[field]).items():
            if (kept := saved.get(name, {}).get(key)) is not None:
                own.copy_(kept)
    pull, offset = linear_terms(job)
    return Optimizer(
        weights=start.clone(),
        **moments,
        anchor=job.start.weights if pull else None,
        offset=None if offset is None else offset.float().view(job.model.layout.size),
        shared=job.model.layout.size,
        pull=pull,
        decay=settings.weight_decay,
        beta1=settings.momentum if settings.optimizer == "sgd" else settings.betas[0],
        beta2=settings.betas[1],
        epsilon=EPSILON,
        nesterov=settings.nesterov,
        decouples_decay=settings.optimizer == "adamw",
        steps=max((int(state.get("step", 0)) for state in saved.values()), default=0),
    )


def state_of(job: Job, optimizer: Optimizer) -> Tree:
    """What it adds to the client's state."""
    if not (settings := job.model.experiment.train).keep_optimizer:
        return {}
    state: Tree = {name: {} for name in job.model.weights}
    for field, key in _moments(settings).items():
        for name, moment in by_name(job.model, optimizer.tensors[field]).items():
            state[name][key] = moment
    for own in state.values() if settings.optimizer != "sgd" else ():
        own["step"] = torch.tensor(optimizer.steps, dtype=torch.float32)
    return {"optimizer": state}


def _moments(settings: Train) -> dict[str, str]:
    """Torch's name for each of the structure's fields."""
    if settings.optimizer != "sgd":
        return dict(zip(("first", "second"), MOMENTS, strict=True))
    return {"first": "momentum_buffer"} if settings.momentum else {}
