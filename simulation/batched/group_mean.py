"""A batched group's mean model, with which every member may reply under plain averaging.

The server's average is then the same, and so are the bytes, but it has one model to read.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from umbel.common.tensors.layout import Layout
from umbel.common.tensors.raw import Tensors
from umbel.simulation.batched.delayed_linear import DelayedLinear

# A sum of squares far below that at which the server refuses an update.
SURELY_SOUND = 1e30


def group_mean(
    layout: Layout,
    stacks: Tensors,
    unfinished: Mapping[str, DelayedLinear],
    losses: Tensor,
    shares: Tensor,
) -> Tensors | None:
    """None if the server might refuse a member, for then it must see each update by itself."""
    means, squares = {}, [losses.sum()]
    for name, stack in stacks.items():
        if name in unfinished:
            means[name], bound = unfinished[name].mean(shares.numpy())
            squares.append(bound)
        elif stack.is_floating_point():
            flat = stack.reshape(len(stack), -1)
            squares.append((values := flat.reshape(-1)).dot(values))
            # Buffers by the server's own rule, under which a constant stays exactly what it is.
            flat = flat if name in layout.weights else flat.cpu().double()
            means[name] = (shares.to(flat) @ flat).view(stack.shape[1:]).to(stack.dtype)
        else:
            means[name] = stack.amax(0)
    return means if torch.stack(squares).sum() < SURELY_SOUND else None
