"""A traced model as the layers that the kernels know: convolutions, and then linear ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from umbel.common.tensors.windows import sliding_windows
from umbel.simulation.batched.operations import MAX_POOLS, RELU, RESHAPES, kind_of, layer_of
from umbel.simulation.batched.program import Program
from umbel.simulation.compiled.library import CannotCompileError

# The values of a `structures.Layer`. Unlike that, they can go to another process.
Fields = dict[str, Any]
_POOL_OPTIONS = ("kernel_size", "stride", "padding", "dilation")


def layers_of(program: Program, weights: Mapping[str, Tensor]) -> list[Fields]:
    """For a vector that holds these weights, in this order."""
    if not program.head:
        raise CannotCompileError("the model does not end in a linear layer")
    starts, size = dict[str | None, int](), 0
    for name, weight in weights.items():
        starts[name], size = size, size + weight.numel()

    def fields(weight: str, bias: str | None, relu: bool = False) -> Fields:
        outputs, inputs = weights[weight].flatten(1).shape
        found = {"weight": starts[weight], "bias": starts.get(bias, -1), "relu": relu}
        return found | {"inputs": inputs, "outputs": outputs, "reads": inputs, "gives": outputs}

    layers: list[Fields] = []
    before, *nodes = shapes = program.trunk_shapes
    for node in nodes:
        kind, layer, last = kind_of(node), layer_of(node), layers[-1] if layers else {}
        if [source for source in node.all_input_nodes if source in shapes] != [before]:
            raise CannotCompileError("the model is not a plain sequence of layers")
        given, found = shapes[before], shapes[node]
        if isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.groups == 1:
            own = fields(f"{node.target}.weight", f"{node.target}.bias")
            layers.append(own | _convolution(layer, given[1:]))
        elif kind in RELU and last:
            last["relu"] = True
        elif kind in MAX_POOLS and _is_unpooled(last, given):
            last |= _pool(node, given[2:])
            last["gives"] = last["outputs"] * len(last["windows"])
        elif kind not in RESHAPES or found[0] != given[0]:
            name = getattr(kind, "__name__", kind)
            raise CannotCompileError(f"there is no kernel for {name} ('{node.name}')")
        if found[1:].numel() != (layers[-1]["gives"] if layers else given[1:].numel()):
            raise CannotCompileError(f"there is no kernel for the options of '{node.name}'")
        before = node
    return layers + [fields(*layer) for layer in program.head]


def _convolution(layer: nn.Conv1d | nn.Conv2d, shape: torch.Size) -> Fields:
    """An example's values are numbered within its padded input.

    `places` are those of the input itself, `origins` the first of each position's patch, and `taps`
    those of the first patch. Each of `windows` lists the positions that one output is the most of.
    """
    channels, *sizes = shape
    spans = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
    if isinstance(layer.padding, str):
        added = [span * (layer.padding == "same") for span in spans]
    else:
        added = [2 * each for each in layer.padding]
    padded = _numbered([channels, *(size + more for size, more in zip(sizes, added, strict=True))])
    places = padded
    for axis, (size, more) in enumerate(zip(sizes, added, strict=True), 1):
        places = places.narrow(axis, more // 2, size)
    patches = _patches(padded[0], layer.kernel_size, layer.stride, layer.dilation)
    return {
        "reads": places.numel(),
        "gives": layer.out_channels * len(patches),
        "padded": padded.numel(),
        "positions": len(patches),
        "window": 1,
        "places": places,
        "taps": padded.flatten(1)[:, :1] + patches[0],
        "origins": patches[:, 0],
        "windows": torch.arange(len(patches)),
    }


def _is_unpooled(layer: Fields, shape: torch.Size) -> bool:
    found = 1, shape[1], shape[2:].numel()
    return found == tuple(layer.get(name) for name in ("window", "outputs", "positions"))


def _pool(node: fx.Node, shape: torch.Size) -> Fields:
    given = dict(zip(_POOL_OPTIONS, node.args[1:], strict=False)) | dict(node.kwargs)
    options = vars(layer) if (layer := layer_of(node)) is not None else given
    size, stride, padding, dilation = (options.get(name) for name in _POOL_OPTIONS)
    has_numbers = not any(isinstance(each, fx.Node) for each in given.values())
    if not has_numbers or torch.tensor(padding or 0).any():
        raise CannotCompileError(f"there is no kernel for the options of '{node.name}'")
    by_axis = (
        torch.tensor(each).expand(len(shape)) for each in (size, stride or size, dilation or 1)
    )
    windows = _patches(_numbered(shape), *(each.tolist() for each in by_axis))
    return {"window": windows.shape[1], "windows": windows}


def _numbered(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape)).view(*shape)


def _patches(
    values: Tensor, sizes: Sequence[int], strides: Sequence[int], gaps: Sequence[int]
) -> Tensor:
    """A row for each position of a sliding window."""
    return sliding_windows(values, sizes, strides, gaps).reshape(-1, math.prod(sizes))
