"""Deriving the stacked form of a model from its layers, with torch.fx."""

import copy
import math
import operator
import warnings
from collections.abc import Callable

from torch import Size, Tensor, fx, nn

from umbel.common.tensors.randomness import seeded
from umbel.simulation.batched import fidelity, winograd
from umbel.simulation.batched.dense_head import HeadLayer
from umbel.simulation.batched.operations import (
    MAX_POOLS,
    RELU,
    RESHAPES,
    Values,
    holds_tensors,
    kind_of,
    layer_of,
    stacked_form,
)
from umbel.simulation.batched.program import Program
from umbel.simulation.batched.stacked_layers import Operation, recorded

# Winograd's form gains at any size, but checking the stacked form must stay quick.
_WINOGRAD_ALLOWANCE = 25


class CannotBatchError(Exception):
    """Says why the clients must take the ordinary loop."""


def trace(
    model: nn.Module, sample: Tensor, *, by_example: bool = False, most_work: float = math.inf
) -> Program:
    """The program for a model, checked against the model itself on a small batch on the CPU.

    `by_example` is for DP-SGD: the program then records each layer's inputs and outputs.
    """
    if fidelity.has_hooks(model):
        raise CannotBatchError("the model has hooks")
    try:
        with seeded(0):
            before = fidelity.random_states()
            traced = fx.symbolic_trace(copy.deepcopy(model).cpu().train())
            if fidelity.random_states() != before:
                raise CannotBatchError("its forward draws random numbers, other than for dropout")
            _pool_before_relu(traced)
            interpreter = fx.Interpreter(traced, garbage_collect_values=False)
            interpreter.run(sample.clone())
        program = _translate(traced, interpreter.env, by_example)
        if 2 * _work(interpreter.env, winograd.suits) > program.convolution_work:
            most_work *= _WINOGRAD_ALLOWANCE
        if program.convolution_work > most_work:
            raise CannotBatchError("convolutions this large gain nothing from batching on a CPU")
        with warnings.catch_warnings():
            # `vmap` says so of an operation that it runs for one client after another.
            warnings.filterwarnings("error", "There is a performance drop")
            if not fidelity.agrees(program, copy.deepcopy(model).cpu().train(), sample):
                raise CannotBatchError("its stacked form gives other logits or gradients")
    except CannotBatchError:
        raise
    except Exception as error:
        raise CannotBatchError(f"its forward cannot be traced ({type(error).__name__})") from error
    return program


def _work(values: Values, counts: Callable[[nn.Module, Size], bool] = lambda *_: True) -> int:
    """The multiply-adds of an example's convolutions."""
    return sum(
        found[0].numel() * layer.weight[0].numel()
        for node, found in values.items()
        if isinstance(layer := layer_of(node), nn.Conv1d | nn.Conv2d)
        and counts(layer, found.shape[2:])
    )


def _pool_before_relu(traced: fx.GraphModule) -> None:
    """The two commute, and this way the ReLU sees a quarter of the values."""
    for pool in list(traced.graph.nodes):
        if kind_of(pool) in MAX_POOLS:
            relu = pool.all_input_nodes[0]
            if kind_of(relu) in RELU and len(relu.users) == 1:
                source = relu.all_input_nodes[0]
                pool.replace_all_uses_with(relu)
                pool.replace_input_with(relu, source)
                relu.replace_input_with(source, pool)
                pool.append(relu)


def _translate(traced: fx.GraphModule, values: Values, by_example: bool) -> Program:
    first, *every, last = traced.graph.nodes
    # Unpacking a pair leaves a node for the half that is not wanted.
    every = [node for node in every if node.users or node.target is not operator.getitem]
    nodes = [node for node in every if holds_tensors(values[node])]
    if not nodes or last.args[0] is not nodes[-1] or not isinstance(values[nodes[-1]], Tensor):
        raise CannotBatchError("its forward does not end in the logits")
    if not all(node.users for node in nodes):
        raise CannotBatchError("its forward computes something that the logits do not use")
    layers = {node: layer for node in nodes if (layer := layer_of(node)) is not None}
    used = [
        f"{n.target}.{name}" for n, layer in layers.items() for name, _ in layer.named_parameters()
    ]
    used += {str(node.target): None for node in nodes if node.op == "get_attr"}
    if len(set(used)) < len(used):
        raise CannotBatchError("it uses a layer twice")
    head, before = ([], len(nodes)) if by_example else _dense_head([first, *nodes], values)
    trunk = _trunk(first, nodes[:before], values, by_example)

    linear = {
        n: f"{n.target}.weight" for n, layer in layers.items() if isinstance(layer, nn.Linear)
    }
    by_hand = {*linear.values(), *(layer.bias for layer in head)}
    at_input = (
        name
        for n, name in linear.items()
        if values[n].shape[:-1] == values[first].shape[:1] and _reads_input(n)
    )
    leaves = [name for name in used if name not in by_hand]
    shapes = {n: getattr(values[n], "shape", Size()) for n in (first, *nodes[:before])}
    return Program(trunk, head, set(used), leaves, next(at_input, None), _work(values), shapes)


def _trunk(
    first: fx.Node, nodes: list[fx.Node], values: Values, by_example: bool
) -> list[tuple[Operation, list[int]]]:
    """These nodes, each after any size that it needs."""
    results, trunk = {first: 0}, list[tuple[Operation, list[int]]]()

    def add(node: fx.Node) -> int:
        if node not in results:
            operation, sources = stacked_form(node, values, len(values[first]))
            if operation is None:
                kind = getattr(kind_of(node), "__name__", node.target)
                raise CannotBatchError(f"{kind} ('{node.name}') has no stacked form")
            if by_example and (layer := layer_of(node)) is not None and [*layer.parameters()]:
                operation = recorded(str(node.target), layer, operation)
            places = [add(source) for source in sources]
            trunk.append((operation, places))
            results[node] = len(trunk)
        return results[node]

    for node in nodes:
        add(node)
    return trunk


def _dense_head(nodes: list[fx.Node], values: Values) -> tuple[list[HeadLayer], int]:
    """The unbranched linear layers and ReLUs at the end, and how many operations come before."""
    head: list[HeadLayer] = []
    start = len(nodes)
    while True:
        relu = kind_of(nodes[start - 1]) in RELU
        index = start - 1 - relu
        node, layer = nodes[index], layer_of(nodes[index])
        chained = all(nodes[i].all_input_nodes == [nodes[i - 1]] for i in range(index, start))
        if not chained or type(layer) is not nn.Linear or values[node].ndim != 2:
            return head, start - 1
        bias = None if layer.bias is None else f"{node.target}.bias"
        head.insert(0, HeadLayer(f"{node.target}.weight", bias, relu))
        start = index


def _reads_input(node: fx.Node) -> bool:
    source = node.all_input_nodes[0]
    return source.op == "placeholder" or (kind_of(source) in RESHAPES and _reads_input(source))
