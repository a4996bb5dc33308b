"""The compiled kernels against autograd, and the rule for their use.

test_batched.py runs its settings through them too, where they apply.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import nets
import pytest
import torch
from helpers import experiment, run_small, same_bits, trained
from hypothesis import assume, given
from hypothesis import strategies as st
from jobs import make_job
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from umbel.common.tensors.randomness import seeded
from umbel.simulation.batched.tracing import trace
from umbel.simulation.compiled.layers import layers_of
from umbel.simulation.compiled.library import CannotCompileError, kernels
from umbel.simulation.compiled.network import Network
from umbel.simulation.compiled.structures import Optimizer

BATCHED = {"simulation.batched": True, "rounds": 1}


@pytest.fixture(autouse=True, scope="module")
def _built():
    try:
        kernels()
    except CannotCompileError as reason:
        if "cannot" in str(reason):
            raise
        pytest.skip(str(reason))


def network_of(model, inputs):
    task = make_job(experiment({}), nets.wide((1, 8, 8), 10)).model.task
    sample = torch.randn(3, *inputs.shape[1:], generator=torch.Generator().manual_seed(0))
    return Network(layers_of(trace(model, sample), dict(model.named_parameters())), task)


def path_of(folder):
    return json.loads((folder / "run.json").read_text())["path"]


def test_a_step_of_two_classes_by_hand():
    """Equal logits give each class a half, so the rows move by the rate times x / 2."""
    model, inputs = nn.Sequential(nn.Linear(3, 2)), torch.tensor([[2.0, 0.0, -4.0]])
    weights = torch.zeros(8)
    batch = inputs, torch.tensor([1])
    loss = network_of(model, inputs).take_steps(Optimizer(weights=weights), batch, [1], [0.5])
    assert loss.tolist() == pytest.approx([0.693147])
    assert weights.tolist() == [-0.5, 0, 1, 0.5, 0, -1, -0.25, 0.25]


@st.composite
def networks(draw):
    """Of any geometry, and of sizes that fill no vector or tile."""
    axes, small = draw(st.integers(1, 2)), st.integers(1, 3)
    convolve, pool = ((nn.Conv1d, nn.MaxPool1d), (nn.Conv2d, nn.MaxPool2d))[axes - 1]
    each = st.tuples(*[small] * axes)
    shape = (draw(small), *draw(st.tuples(*[st.integers(6, 15)] * axes)))
    layers, width = [], shape[0]
    for _ in range(draw(st.integers(0, 2))):
        padding = draw(st.one_of(each, st.sampled_from(["same", "valid"])))
        stride = 1 if padding == "same" else draw(st.integers(1, 2))
        options = draw(each), stride, padding, draw(st.integers(1, 2))
        layers += [
            convolve(width, width := draw(st.integers(1, 7)), *options, bias=draw(st.booleans()))
        ]
        after = [nn.ReLU(), pool(draw(each), draw(st.integers(1, 2)))]
        layers += draw(st.permutations(after))[: draw(st.integers(0, 2))]
    layers.append(nn.Flatten())
    try:
        width = nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[1]
    except RuntimeError:
        width = 0
    assume(width)
    for units in draw(st.lists(st.integers(1, 21), max_size=2)):
        layers += [nn.Linear(width, width := units, draw(st.booleans()))]
        layers += [nn.ReLU()] * draw(st.booleans())
    return nn.Sequential(*layers, nn.Linear(width, 5)), shape


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(networks(), st.lists(st.integers(1, 20), min_size=2, max_size=2), st.sampled_from([0, 0.5]))
def test_steps_of_any_network_are_torchs(drawn, sizes, momentum):
    model, shape = drawn
    with seeded(0):
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.6 / weight[0].numel() ** 0.5)
        inputs, labels = torch.randn(sum(sizes), *shape), torch.randint(5, [sum(sizes)])
    weights = parameters_to_vector(model.parameters()).detach()
    velocity = torch.zeros_like(weights) if momentum else None
    own = Optimizer(weights=weights, first=velocity, beta1=momentum)
    # As it goes to another machine.
    network = pickle.loads(pickle.dumps(network_of(model, inputs)))
    losses = network.take_steps(own, (inputs, labels), sizes, [0.1, 0.1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    for found, x, y in zip(losses, inputs.split(sizes), labels.split(sizes), strict=True):
        (loss := functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(found, loss.detach(), rtol=1e-4, atol=1e-5)
    expected = parameters_to_vector(model.parameters()).detach()
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


def convolutional(shape, classes):
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(18, 9), nn.ReLU(), nn.Linear(9, classes)),
    )


@pytest.mark.parametrize(("pixel", "label"), [(torch.nan, 0), (0.0, 10), (0.0, -1)])
def test_nan_and_impossible_labels_show_in_the_loss(pixel, label):
    model, inputs = convolutional((1, 8, 8), 10), torch.ones(2, 1, 8, 8)
    inputs[1, 0, 3, 3] = pixel
    optimizer = Optimizer(weights=parameters_to_vector(model.parameters()).detach())
    batch = inputs, torch.tensor([0, label])
    assert network_of(model, inputs).take_steps(optimizer, batch, [2], [0.1]).isnan()


def test_examples_of_another_shape_are_not_read():
    model = convolutional((1, 8, 8), 10)
    network, batch = network_of(model, torch.ones(1, 1, 8, 8)), (torch.ones(2, 9), torch.zeros(2))
    with pytest.raises(RuntimeError, match="same shape"):
        network.take_steps(Optimizer(weights=torch.zeros(999)), batch, [2], [0.1])


@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": "adamw", "train.keep_optimizer": True, "train.class_weights": {"1": 2}},
        {"strategy.name": "scaffold", "strategy.mu": 0.1, "train.augment": ["flip"]},
        {"personalisation.local": ["head"], "attack": {"kind": "label-flip", "share": 0.4}},
    ],
)
def test_the_usual_methods_are_compiled(tmp_path, changes):
    run_small(changes | BATCHED, model=convolutional, out=tmp_path)
    assert ", compiled, " in path_of(tmp_path)


def test_a_regression_is_compiled_and_agrees_with_the_ordinary_loop(tmp_path):
    inputs = torch.randn(90, 7, generator=torch.Generator().manual_seed(0))
    data = {"train_data": (rows := TensorDataset(inputs, inputs[:, 0] * 3)), "test_data": rows}
    changes = {"data": {"task": "regression"}, "rounds": 1, "train.lr": 0.01}
    found = trained(changes | BATCHED, out=tmp_path, **data)
    assert ", compiled, " in path_of(tmp_path)
    torch.testing.assert_close(found, trained(changes, **data), rtol=0, atol=1e-5)


def test_long_jobs_in_blocks_and_on_threads_give_the_same_bits(monkeypatch):
    changes = BATCHED | {"strategy": {"name": "fedbuff", "buffer": 3}, "timing.speeds": "steps"}
    changes |= {"train.optimizer": "adam", "train.lr": 0.01, "train.augment": ["crop"]}
    whole = trained(changes | {"simulation.threads": 1}, model=convolutional)
    monkeypatch.setattr("umbel.simulation.compiled.cohort._BLOCK_VALUES", 1)
    assert same_bits(trained(changes | {"simulation.threads": 3}, model=convolutional), whole)


def pooled(**options):
    def build(shape, classes):
        layers = nn.Sequential(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2, **options), nn.Flatten())
        return layers.append(nn.Linear(32, classes))

    return build


class GlobalPool(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 4, 3), nn.Linear(4, classes)

    def forward(self, x):
        y = self.convolution(x)
        return self.head(functional.max_pool2d(y, y.size(2)).flatten(1))


def overhanging_pool(shape, classes):
    pool = nn.MaxPool2d(3, 2, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(1, 4, 7), pool, nn.Flatten(), nn.Linear(4, classes))


@pytest.mark.parametrize(
    ("changes", "model", "reason"),
    [
        ({"simulation.compiled": False}, None, "simulation.compiled is false"),
        ({"train.clip": 1.0}, None, "acts in each step"),
        ({"train.batch_size": 100}, None, "the batches are large"),
        ({}, nets.normed, "buffers"),
        ({}, pooled(padding=1), "no kernel for the options of '_1'"),
        ({}, pooled(ceil_mode=True), "no kernel for the options of '_1'"),
        ({}, lambda *_: convolutional(*_).insert(1, nn.Tanh()), "no kernel for Tanh"),
        ({}, GlobalPool, "no kernel for the options of 'max_pool2d'"),
        ({}, overhanging_pool, "the kernels cannot take it"),
        ({}, lambda *_: convolutional(*_).append(nn.LogSoftmax(1)), "does not end in a linear"),
    ],
)
def test_what_has_no_kernel_is_stacked_and_says_why(tmp_path, changes, model, reason):
    run_small(changes | BATCHED, model=model, out=tmp_path)
    assert ", stacked (" in path_of(tmp_path)
    assert reason in path_of(tmp_path)


def test_weights_with_channels_last_are_compiled(tmp_path):
    def build(shape, classes):
        layers = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(48, classes)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    changes = {"strategy.name": "scaffold", "rounds": 1}
    found = trained(changes | BATCHED, model=build, out=tmp_path)
    assert ", compiled, " in path_of(tmp_path)
    torch.testing.assert_close(found, trained(changes, model=build), rtol=0, atol=1e-5)


def test_a_run_can_go_on_without_the_kernels_and_is_told_what_that_means(tmp_path, caplog):
    run_small(BATCHED, out=tmp_path)
    run_small(BATCHED | {"rounds": 2}, out=tmp_path, resume=True)
    assert "last bits" not in caplog.text
    run_small(BATCHED | {"rounds": 3, "simulation.compiled": False}, out=tmp_path, resume=True)
    assert "compiled, in this process, so the last bits will differ" in caplog.text


def test_a_run_that_was_stored_without_the_key_stays_stacked(tmp_path):
    stacked = BATCHED | {"simulation.compiled": False}
    run_small(stacked, out=tmp_path)
    for file in tmp_path.rglob("experiment.toml"):
        file.write_text(file.read_text().replace("compiled = false\n", ""))
    resumed = trained(BATCHED | {"rounds": 2}, out=tmp_path, resume=True)
    assert same_bits(resumed, trained(stacked | {"rounds": 2}))


def test_kernels_that_give_another_gradient_are_not_used(tmp_path, monkeypatch):
    def without_relus(layers, task):
        return Network([each | {"relu": False} for each in layers], task)

    monkeypatch.setattr("umbel.simulation.compiled.network.Network", without_relus)
    run_small(BATCHED, model=convolutional, out=tmp_path)
    assert "the kernels give another loss or gradient" in path_of(tmp_path)


@pytest.mark.parametrize(
    ("compiler", "cache", "reason"),
    [
        ("no-such-cc", "cache", "there is no C compiler 'no-such-cc'"),
        ("cc --no-such-flag", "cache", "'cc' cannot build the kernels: .*no-such-flag"),
        ("cc", "file", "cannot be built: .*Not a directory"),
    ],
)
def test_a_failed_build_says_why_and_leaves_no_library(
    tmp_path, monkeypatch, compiler, cache, reason
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    with pytest.raises(CannotCompileError, match=reason):
        kernels.__wrapped__()
    assert not [*tmp_path.rglob("*.so")]


def test_without_a_compiler_the_demo_is_stacked(tmp_path):
    command = [Path(sys.executable).with_name("umbel"), "simulate", "--set", "rounds=1"]
    environment = os.environ | {"CC": "no-such-cc"}
    subprocess.run([*command, "--out", tmp_path / "run"], env=environment, check=True)
    assert "stacked (there is no C compiler" in path_of(tmp_path / "run")
