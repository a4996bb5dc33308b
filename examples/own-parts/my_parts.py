"""A codec and a strategy from outside the package."""

import struct

import numpy as np
import torch


class Signs:
    """One bit for each value, and their mean size."""

    def encode(self, values, generator):
        return struct.pack("<f", values.abs().mean()) + np.packbits(values.numpy() > 0).tobytes()

    def decode(self, data, count):
        (size,) = struct.unpack_from("<f", data)
        bits = np.unpackbits(np.frombuffer(data, np.uint8, offset=4), count=count)
        return (torch.from_numpy(bits) * 2.0 - 1) * size


def centred_clipping(updates, examples, state, radius):
    """No client pulls the step further than `radius` from the last one."""
    centre = state.get("centre", torch.zeros_like(updates[0]))
    pulls = updates - centre
    pulls *= (radius / pulls.norm(dim=1, keepdim=True)).clamp(max=1)
    state["centre"] = centre + examples @ pulls / examples.sum()
    return state["centre"]
