"""A model cut into stages, so that several sets of its weights can be applied at once."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from umbel.common.arrays import Tensors
from umbel.common.evaluation import placement
from umbel.common.layout import Layout
from umbel.common.models.small_cnns import Square
from umbel.simulation.fidelity import has_hooks

Chain = list[tuple[str, nn.Module]]
# Layers without weights that treat each row alone, so that all models' rows can go in together.
_SHARED = {
    *(nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout2d, nn.MaxPool2d, nn.AvgPool2d, Square),
    *(nn.AdaptiveAvgPool2d, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
}


class Stages:
    """The stages of an `nn.Sequential`. Any other model is a single layer, with no first stage."""

    def __init__(self, model: nn.Module, layout: Layout, sample: Tensor) -> None:
        """`sample` is a batch of one row, ready for the model."""
        model = copy.deepcopy(model).eval().requires_grad_(False)
        self.layout, (self.device, self.dtype) = layout, placement(model)
        is_chain = type(model) is nn.Sequential and not has_hooks(model) and not layout.tied
        chain: Chain = [("", model)]
        # A layer that is used twice is listed once.
        if is_chain and len(children := list(model.named_children())) == len(model._modules):
            chain = [(f"{name}.", layer) for name, layer in children]
        # Other people's layers may call `view`, which needs the usual order in memory.
        self._channels_last = any(type(layer) is nn.MaxPool2d for layer in model.modules()) and all(
            type(layer).__module__.startswith(("torch.nn.", "umbel.")) for layer in model.modules()
        )
        entries = model.state_dict(keep_vars=True)
        self._entries = {
            prefix: {name: entries[name] for name in layout.travelling if name.startswith(prefix)}
            for prefix, _ in chain
        }
        self._lead: Chain = []
        self._rest = _pooling_first(chain)
        # How many values the first layer gives for a row, if its outputs can be mixed.
        self.first_width = 0
        index = next(n for n, (_, layer) in enumerate(chain) if type(layer) not in _SHARED)
        if self._is_linear(*chain[index]):
            self._lead, self._rest = chain[: index + 1], _pooling_first(chain[index + 1 :])
            weights = layout.snapshot(entries).weights[None]
            self.first_width = self.begin(sample, weights).numel()

    def prepared(self, tensors: Tensors) -> Tensors:
        """Stacked entries, on the device and in the types that the layers want."""
        entries = self.layout.travelling
        return {name: stack.to(self.device, entries[name].dtype) for name, stack in tensors.items()}

    def begin(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The first layer's outputs under each client's weights, or else the inputs."""
        if not self._lead:
            return inputs
        for _, layer in self._lead[:-1]:
            inputs = layer(inputs)
        (prefix, first), tensors = self._lead[-1], self.layout.views(weights)
        weight, bias = (tensors.get(prefix + key) for key in ("weight", "bias"))
        assert weight is not None
        weight, bias = weight.flatten(0, 1), None if bias is None else bias.flatten()
        if isinstance(first, nn.Conv2d):
            outputs = functional.conv2d(
                inputs, weight, bias, first.stride, first.padding, first.dilation
            )
            outputs = torch.unflatten(outputs, 1, (len(weights), -1)).transpose(0, 1)
            return (outputs.movedim(2, -1) if self._channels_last else outputs).contiguous()
        outputs = functional.linear(inputs, weight, bias)
        return torch.unflatten(outputs, -1, (len(weights), -1)).movedim(-2, 0).contiguous()

    def finish(
        self, begun: Tensor, shares: Tensor, tensors: Tensors, places: Tensor | None
    ) -> Tensor:
        """The outputs, of shape (model, row, ...), for some places among the rows or for all."""
        if self._lead:
            values = (shares @ begun.flatten(1)).view(len(shares), *begun.shape[1:])
        else:
            values = begun.expand(len(shares), *begun.shape).clone()
        if places is not None:
            values = values.index_select(1, places.to(self.device))
        if self._lead and self._channels_last and isinstance(self._lead[-1][1], nn.Conv2d):
            values = values.movedim(-1, 2)
        for prefix, layer in self._rest:
            values = self._apply(prefix, layer, values, tensors)
        return values

    def _apply(self, prefix: str, layer: nn.Module, values: Tensor, tensors: Tensors) -> Tensor:
        if type(layer) in _SHARED:
            outputs: Tensor = layer(values.flatten(0, 1))
            return outputs.view(len(values), -1, *outputs.shape[1:])
        if type(layer) is nn.Linear and self._is_linear(prefix, layer) and values.ndim == 3:
            weight, bias = tensors[f"{prefix}weight"].mT, tensors.get(f"{prefix}bias")
            return values @ weight if bias is None else torch.baddbmm(bias[:, None], values, weight)
        each = []
        for index, own in enumerate(values):
            for name, entry in self._entries[prefix].items():
                entry.data = tensors[name][index]
            each.append(layer(own))
        return each[0][None] if len(each) == 1 else torch.stack(each)

    def _is_linear(self, prefix: str, layer: nn.Module) -> bool:
        """Whether it is a plain product with weights that the clients train, in full precision."""
        is_plain = type(layer) is nn.Linear or (
            type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
        )
        return is_plain and all(
            prefix + name in self.layout.weights and weight.dtype == self.layout.dtype
            for name, weight in layer.named_parameters()
        )


def _pooling_first(chain: Chain) -> Chain:
    """A ReLU and a max pool commute, and this way the ReLU sees a quarter of the values."""
    chain = list(chain)
    for index in range(len(chain) - 1):
        if (type(chain[index][1]), type(chain[index + 1][1])) == (nn.ReLU, nn.MaxPool2d):
            chain[index], chain[index + 1] = chain[index + 1], chain[index]
    return chain
