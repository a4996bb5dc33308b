"""Batched cohorts against the ordinary loop, which defines the right answer."""

import json
import logging
from functools import partial

import nets
import pytest
import torch
from helpers import ROOT, experiment, rows, run_small, same_bits, trained
from jobs import EXAMPLES, make_job
from set_ups import FEDDIP, SUB_FEDAVG, both_ways
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from umbel.common import models
from umbel.common.models.recurrent import Gru
from umbel.common.tensors.randomness import seeded
from umbel.simulation import simulate
from umbel.simulation.batched import winograd
from umbel.simulation.batched.cohort import Cohort
from umbel.simulation.batched.tracing import CannotBatchError, trace

BATCHED = {"simulation.batched": True}
STACKED = BATCHED | {"simulation.compiled": False}
_generator = torch.Generator().manual_seed(0)
IMAGES = TensorDataset(torch.randn(700, 1, 16, 16, generator=_generator), torch.arange(700) % 5)
# Clients of unequal size, with short last batches, over several blocks of steps.
UNEQUAL = {
    "data.train_examples": 700,
    "partition": {"clients": 4, "scheme": "dirichlet", "min_examples": 5},
    "rounds": 2,
}
MOMENTUM = {"train.momentum": 0.9, "train.lr": 0.01}
PRIVATE = {"privacy": {"noise": 0.5, "accountant": "rdp", "repeatable": True, "reveal": ["loss"]}}
SETTINGS = {
    "plain": {},
    "momentum": MOMENTUM,
    "everything": MOMENTUM
    | {"train.nesterov": True, "train.weight_decay": 0.1, "strategy.mu": 0.5, "train.epochs": 2}
    | {"schedule.name": "cosine", "schedule.warmup": "1ep", "strategy.weighting": "uniform"},
    "kept": MOMENTUM | {"train.keep_optimizer": True, "strategy.clients_per_round": 3},
    "steps": {"train.steps": 9, "train.weight_decay": 0.1, "strategy.name": "median"},
    "short": MOMENTUM | {"train.steps": 4, "train.weight_decay": 0.1, "strategy.mu": 0.5},
    "short and unequal": {"partition": {"clients": 16, "scheme": "dirichlet", "alpha": 5.0}},
    "weighted and augmented": {
        "train.class_weights": {"1": 3.0},
        "train.augment": ["crop", "flip"],
    },
    "clipped": {"train.clip": 0.3, "strategy.name": "fedavgm"},
    "masked": FEDDIP | MOMENTUM | {"pruning.initial_sparsity": 0.9, "rounds": 2},
    "regrowing": FEDDIP | {"pruning.regrowth": True, "strategy.mu": 0.1, "rounds": 2},
    "penalised": FEDDIP | {"pruning.prune": False, "pruning.penalty": 0.1, "rounds": 2},
    "scaffold": MOMENTUM | {"strategy.name": "scaffold", "strategy.mu": 0.1, "train.momentum": 0},
    "private": PRIVATE | MOMENTUM | {"train.batch_size": 40, "strategy.mu": 0.1},
}
# Adam would make steps of full length from the rounding errors of a bias before batch norm.
ON_PLAIN_MODELS = {
    "adam": {"train.optimizer": "adam", "train.lr": 0.001, "strategy.mu": 0.1},
    "adamw, kept": {"train.optimizer": "adamw", "train.lr": 0.001, "train.keep_optimizer": True}
    | {"train.weight_decay": 0.1, "strategy.clients_per_round": 3, "schedule.name": "cosine"},
    "feddyn": {"strategy.name": "feddyn"},
    "fednova": MOMENTUM | {"strategy.name": "fednova"},
    "plateau": {"schedule": {"name": "plateau", "patience": 0}, "train.epochs": 4, "train.lr": 0.0},
    "empty batches": PRIVATE | {"train.batch_size": 1, "train.steps": 12, "train.lr": 0.01},
    "fedbuff": {"strategy": {"name": "fedbuff", "buffer": 3}, "timing.speeds": "steps"},
    "cut short": {"strategy": {"name": "port", "buffer": 2, "max_staleness": 1}, "rounds": 4}
    | {"timing.speeds": "steps", "train.epochs": 3, "train.lr": 0.01},
}
PERSONAL = {
    "head": {"local": ["head"]},
    "first layer": {"local": ["1"]},
    "fedbn": {"method": "fedbn"},
    "fedrep": {"method": "fedrep"},
    "ditto": {"method": "ditto"},
}


def run_on_images(changes, model, data=IMAGES, **options):
    return run_small(UNEQUAL | changes, model=model, train_data=data, test_data=data, **options)


def assert_paths_agree(changes, model, caplog, data=IMAGES, **options):
    """Stacked, and compiled too if the kernels apply."""
    ordinary = run_on_images(changes, model, data)
    for way in (BATCHED, STACKED):
        caplog.clear()
        with caplog.at_level(logging.INFO, "umbel"):
            batched = run_on_images(changes | way, model, data, **options)
        assert "as batched cohorts" in caplog.text
        assert_runs_agree(batched, ordinary)
        if ", stacked (" in caplog.text:
            return batched.metrics, ordinary.metrics
    raise AssertionError("simulation.compiled = false still gave the kernels")


def assert_runs_agree(batched, ordinary):
    torch.testing.assert_close(
        batched.model.state_dict(),
        ordinary.model.state_dict(),
        atol=1e-4,
        rtol=0,
        check_device=False,
    )
    assert batched.metrics.train_loss.tolist() == pytest.approx(
        ordinary.metrics.train_loss, abs=1e-4, nan_ok=True
    )
    for column in ("bytes_up", "bytes_down", "clients_used"):
        assert batched.metrics[column].tolist() == ordinary.metrics[column].tolist()


@pytest.mark.parametrize("model", [nets.wide, nets.normed, nets.Residual])
@pytest.mark.parametrize("setting", SETTINGS)
def test_every_setting_agrees_with_the_ordinary_loop(setting, model, caplog):
    assert_paths_agree(SETTINGS[setting], model, caplog)


@pytest.mark.parametrize("setting", ON_PLAIN_MODELS)
def test_further_settings_agree_with_the_ordinary_loop(setting, caplog):
    assert_paths_agree(ON_PLAIN_MODELS[setting], nets.wide, caplog)


@pytest.mark.parametrize("name", PERSONAL)
def test_what_stays_with_clients_agrees_with_the_ordinary_loop(name, caplog):
    changes = {"personalisation": PERSONAL[name], "evaluation.clients": True}
    model = nets.wide if name == "first layer" else nets.normed
    batched, ordinary = assert_paths_agree(changes, model, caplog)
    column = "personal_loss" if name == "ditto" else "client_loss"
    assert batched[column].tolist() == pytest.approx(ordinary[column], abs=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        nets.Recurrent,
        nets.Reader,
        nets.with_softmax,
        partial(Gru, hidden=5, layers=2, bidirectional=True),
    ],
)
def test_recurrent_layers_and_other_operations_agree_with_the_ordinary_loop(model, caplog):
    assert_paths_agree(MOMENTUM, model, caplog)


_PIXELS = IMAGES.tensors[0][:120, :, :6, :7]
TASKS = {
    "multi-label": (_PIXELS[:, 0, 0, :3] > 0).long(),
    "regression": _PIXELS[:, 0, 0, :2],
    "survival": torch.stack([_PIXELS[:, 0, 0, 0].exp(), (_PIXELS[:, 0, 0, 1] > -1).float()], 1),
    "segmentation": (_PIXELS[:, 0] > 0).long(),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_tasks_loss_agrees_with_the_ordinary_loop(task, caplog):
    data = TensorDataset(_PIXELS, TASKS[task])
    changes = {
        "data.task": task,
        "data.train_examples": 110,
        "partition": {"clients": 3},
        "rounds": 1,
    }
    if task == "segmentation":
        changes |= {"model": {"name": "unet", "widths": [2, 4]}, "train.augment": ["flip"]}
    assert_paths_agree(changes | {"train.lr": 0.01}, None, caplog, data=data)


def test_private_steps_of_every_layer_agree_with_the_ordinary_loop(caplog):
    assert_paths_agree(SETTINGS["private"], nets.every_layer, caplog)


@pytest.mark.parametrize("model", [nets.wide, nets.normed])
def test_clients_own_masks_agree_with_the_ordinary_loop(model, caplog):
    assert_paths_agree(SUB_FEDAVG, model, caplog)


@pytest.mark.parametrize("model", [models.logistic, models.lenet5, nets.every_layer])
@pytest.mark.parametrize("setting", ["plain", "everything"])
def test_every_layer_agrees_with_the_ordinary_loop(setting, model, caplog):
    assert_paths_agree(SETTINGS[setting] | {"simulation.threads": 2}, model, caplog)


def wide_channels(shape, classes):
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 4, 4), nn.Tanh(), nn.Conv2d(64, 65, 3, padding=1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(65 * 16, classes)),
    )


@pytest.mark.parametrize("setting", [{}, PRIVATE])
def test_winograds_convolutions_agree_with_the_ordinary_loop(setting, caplog):
    changes = {"train.batch_size": 40, "train.steps": 2, "rounds": 1}
    assert winograd.suits(wide_channels((1, 16, 16), 5)[2], (4, 4))
    assert winograd.pays(torch.empty(40, 64, 4, 4), torch.empty(1, 65, 64, 3, 3))
    assert_paths_agree(setting | changes, wide_channels, caplog)


def test_large_convolutions_are_batched_only_if_most_take_winograds_form():
    def model(channels):
        layers = nn.Conv2d(channels, 64, 4, 4), *wide_channels((1, 16, 16), 5)[2:]
        return nn.Sequential(*layers), torch.ones(3, channels, 16, 16).cumsum(0)

    assert trace(*model(1), most_work=100_000).convolution_work == 16 * 64 * (16 + 9 * 65)
    with pytest.raises(CannotBatchError, match="this large"):
        trace(*model(40), most_work=100_000)


@pytest.mark.parametrize("block", [700, 10**6])
def test_winograds_form_is_the_convolution_with_its_gradients(block, monkeypatch):
    monkeypatch.setattr(winograd, "_BLOCK_VALUES", block)
    with seeded(0):
        shapes = (3, 2 * 5, 8, 12), (2, 7, 5, 3, 3), (2 * 7,)
        given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = nn.functional.conv2d(given[0], given[1].flatten(0, 1), given[2], padding=1, groups=2)
    found, expected = (
        (outputs, *torch.autograd.grad(outputs.sin().sum(), given))
        for outputs in (winograd.convolve(*given), expected)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def test_agreement_after_a_round_on_real_data(require_data):
    require_data("mnist")
    first, second = (
        simulate(
            ROOT / "examples" / "mnist-iid.toml", changes={"rounds": 1, "simulation.batched": on}
        )
        for on in (True, False)
    )
    # On some processors, rounding carries one example across a ReLU's threshold.
    one, other = (parameters_to_vector(each.model.parameters()) for each in (first, second))
    assert (one - other).norm() < 1e-3 * other.norm()


@pytest.mark.parametrize(("cores", "way"), [(1, STACKED), (2, STACKED), (2, BATCHED)])
@pytest.mark.parametrize(
    "changes",
    [
        SETTINGS["kept"],
        both_ways("signs") | MOMENTUM,
        SETTINGS["scaffold"],
        ON_PLAIN_MODELS["adamw, kept"] | {"schedule.name": "constant"},
        {
            "strategy": {"name": "fedbuff", "buffer": 3},
            "partition.clients": 9,
            "train.momentum": 0.5,
        }
        | {"timing": {"speeds": "steps", "up_mbps": 0.1}, "train.keep_optimizer": True},
    ],
)
def test_a_batched_run_repeats_and_resumes_bit_for_bit(tmp_path, changes, cores, way):
    changes = changes | way | {"simulation.threads": cores, "evaluation.clients": True}
    unbroken = run_on_images(changes | {"rounds": 4}, nets.wide).model
    run_on_images(changes, nets.wide, out=tmp_path)
    resumed = run_on_images(changes | {"rounds": 4}, nets.wide, out=tmp_path, resume=True).model
    assert same_bits(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(
    "length", [{"train.epochs": 1}, {"train.batch_size": 50, "partition": {"clients": 7}}]
)
@pytest.mark.parametrize("way", [BATCHED, STACKED])
def test_one_diverging_client_is_named_and_spoils_no_other(tmp_path, length, way):
    inputs, labels = IMAGES.tensors
    poisoned = TensorDataset(torch.cat([inputs[:-1], inputs[-1:] * 1e30]), labels)
    results = [
        run_small(
            UNEQUAL | {"rounds": 1} | length | path,
            model=nets.wide,
            train_data=poisoned,
            test_data=IMAGES,
            out=tmp_path / name,
        )
        for name, path in (("batched", way), ("ordinary", {}))
    ]
    torch.testing.assert_close(
        *(result.model.state_dict() for result in results), atol=1e-4, rtol=0
    )
    left_out = [
        [bool(row["reason"]) for row in rows(tmp_path / name / "clients.csv")]
        for name in ("batched", "ordinary")
    ]
    assert left_out[0] == left_out[1]
    assert sum(left_out[0]) == 1


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(64, 64), function

    def forward(self, x):
        return self.function(self.layer, x.flatten(1))


def overwrites_what_it_reuses(layer, x):
    hidden = layer(x)
    return nn.functional.relu(hidden, inplace=True) + hidden


class Damped(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1.0)
    backward = staticmethod(lambda context, gradient: gradient * 0.1)


def hooked(shape, classes):
    model = nets.normed(shape, classes)
    model[1].weight.register_hook(lambda gradient: gradient * 0)
    return model


class FixedBackbone(nn.Sequential):
    def __init__(self, shape, classes):
        super().__init__(nn.Linear(64, 8), nn.Linear(8, classes))

    def forward(self, x):
        with torch.no_grad():
            x = self[0](x.flatten(1))
        return self[1](x)


def test_a_resumed_asynchronous_run_batches_the_same_groups(tmp_path, monkeypatch):
    """Slow links leave replies on their way at the end of a round."""
    changes = STACKED | {"strategy": {"name": "fedbuff", "buffer": 3}, "partition.clients": 9}
    changes |= {"timing": {"speeds": "steps", "up_mbps": 0.01}}
    groups, train = [], Cohort.train

    def noting(cohort, *arguments):
        groups.append([job.position for job in cohort._jobs])
        return train(cohort, *arguments)

    monkeypatch.setattr(Cohort, "train", noting)
    run_on_images(changes | {"rounds": 4}, nets.wide)
    unbroken, groups[:] = groups[:], []
    for rounds in (1, 2, 4):
        run_on_images(changes | {"rounds": rounds}, nets.wide, out=tmp_path, resume=rounds > 1)
    assert groups == unbroken
    assert max(map(len, groups)) == 3


def test_hooks_on_parameters_are_kept():
    first, later = (trained(BATCHED | {"rounds": n}, model=hooked) for n in (1, 2))
    assert torch.equal(first["1.weight"], later["1.weight"])
    assert not torch.equal(first["1.bias"], later["1.bias"])


@pytest.mark.parametrize(
    ("changes", "model", "reason"),
    [
        ({"strategy.name": "moon"}, None, "moon is not batched"),
        ({}, lambda *_: nn.Sequential(nn.Flatten(), nn.PReLU()), "has no stacked form"),
        ({}, lambda *_: Custom(lambda layer, x: layer(x / x.max())), "other logits"),
        ({}, lambda *_: Custom(lambda layer, x: layer(x) / x.size(0)), "other logits"),
        ({}, FixedBackbone, "or gradients"),
        ({}, lambda *_: Custom(lambda layer, x: Damped.apply(layer(x))), "ordinary loop"),
        ({}, lambda *_: Custom(lambda layer, x: layer(x) * torch.rand(1).item()), "draws random"),
        ({}, lambda *_: Custom(lambda layer, x: [x.relu(), layer(x)][1]), "do not use"),
        ({}, nets.Awkward, "frozen, tied"),
        ({}, lambda *_: Custom(lambda layer, x: layer(layer(x))), "uses a layer twice"),
        (
            {},
            lambda *_: Custom(lambda layer, x: layer(x if x.sum() > 0 else -x)),
            "cannot be traced",
        ),
        ({}, lambda *_: Custom(lambda layer, x: layer(x).tanh_()), "no stacked form"),
        (
            {},
            lambda *_: Custom(lambda layer, x: nn.functional.log_softmax(layer(x), 0)),
            "other logits",
        ),
        ({}, lambda *_: Custom(overwrites_what_it_reuses), "other logits"),
    ],
)
def test_what_cannot_be_batched_takes_the_ordinary_loop_and_says_why(
    tmp_path, changes, model, reason
):
    changes = changes | {"rounds": 1}
    assert same_bits(
        trained(changes | BATCHED, model=model, out=tmp_path), trained(changes, model=model)
    )
    path = json.loads((tmp_path / "run.json").read_text())["path"]
    assert path.startswith("on the ordinary loop")
    assert reason in path


@pytest.mark.parametrize("build", [nets.wide, nets.normed])
def test_a_cohort_misplaces_no_tensor_and_never_reads_one(build, monkeypatch):
    monkeypatch.setattr("umbel.simulation.batched.cohort._WIDE_INPUT", 64)
    settings, model = experiment(MOMENTUM | {"strategy.mu": 0.1}), build((1, 8, 8), 10)
    program, meta = trace(model, torch.randn(3, 1, 8, 8)), torch.device("meta")
    results, _ = Cohort(program, [make_job(settings, model, device=meta)] * 2).train(EXAMPLES)
    assert {tensor.device for tensor in (results[1].loss, *results[1].model.values())} == {meta}


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["everything", "kept", "masked"])
def test_cohorts_on_cuda_agree_with_the_ordinary_loop(setting, caplog):
    assert_paths_agree(SETTINGS[setting], nets.wide, caplog, device="cuda")
