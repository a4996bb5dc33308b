"""The built-in models, and the user's own."""

import importlib
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from torch import nn

from umbel.common import schema
from umbel.common.datasets import DataSet
from umbel.common.errors import InputError
from umbel.common.model_schema import Model
from umbel.common.randomness import derive, seeded_torch

# Called as build(input_shape, num_classes, **the other keys of [model]).
ModelFactory = Callable[..., nn.Module]


def logistic(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    return mlp(input_shape, num_classes, hidden=[])


def mlp(input_shape: Sequence[int], num_classes: int, hidden: Sequence[int]) -> nn.Module:
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
    layers |= _dense_layers([math.prod(input_shape), *hidden, num_classes], first_relu=1)
    return nn.Sequential(layers)


def lenet5(input_shape: Sequence[int], num_classes: int) -> nn.Module:
    if len(input_shape) != 3 or min(input_shape[1:]) < 12:
        raise InputError(
            f"model.name: lenet5 needs images of at least 12 x 12, and these inputs have shape "
            f"{list(input_shape)}; use mlp"
        )
    channels, *sides = input_shape
    features = 16 * math.prod((side // 2 - 4) // 2 for side in sides)
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(channels, 6, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
    )
    layers |= _dense_layers([features, 120, 84, num_classes], first_relu=3)
    return nn.Sequential(layers)


def _dense_layers(widths: Sequence[int], first_relu: int) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    for index, (fan_in, fan_out) in enumerate(pairwise(widths)):
        if index:
            layers[f"relu{first_relu + index - 1}"] = nn.ReLU()
        layers[f"fc{index + 1}"] = nn.Linear(fan_in, fan_out)
    return layers


_BUILT_IN: dict[str, ModelFactory] = {"logistic": logistic, "mlp": mlp, "lenet5": lenet5}


def find_factory(settings: Model, folder: Path) -> ModelFactory:
    """A built-in model, or `module:function` from the folder, the working folder or the path."""
    if not settings.is_own_code:
        return _BUILT_IN[settings.name]
    module, _, function = settings.name.partition(":")
    for place in (Path.cwd(), folder.resolve()):
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    try:
        factory: ModelFactory = getattr(importlib.import_module(module), function)
    except Exception as error:
        raise InputError(f"model.name: cannot load '{settings.name}': {error}") from error
    return factory


def build_model(factory: ModelFactory, experiment: schema.Experiment, data: DataSet) -> nn.Module:
    """The run's initial model, which depends only on the seed."""
    with seeded_torch(derive(experiment.seed, "initial model")):
        try:
            model = factory(data.input_shape, data.num_classes, **experiment.model.arguments)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"model: building it failed: {error!r}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model: its builder returned {type(model).__name__}, not an nn.Module")
    return model
