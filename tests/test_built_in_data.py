import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torch
from helpers import experiment, run_small
from hypothesis import given
from hypothesis import strategies as st

from umbel.common import InputError, datasets, models, schema
from umbel.common.datasets import load_data_set
from umbel.common.devices import CPU
from umbel.common.evaluation import evaluate
from umbel.common.examples import Examples
from umbel.common.partition import Partition, deal


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [("digits", 1437, 360), ("mnist", 60_000, 10_000), ("fashion-mnist", 60_000, 10_000)],
)
def test_built_in_sets_are_whole_and_standardised(name, train, test, require_data):
    if name != "digits":
        require_data(name)
    data = load_data_set(name)
    assert (len(data.train()), len(data.test()), data.num_classes) == (train, test, 10)
    inputs, _ = data.train().batch(torch.arange(train), CPU, torch.float32)
    assert inputs.shape[1:] == data.input_shape
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=0.005)


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    theirs, ours = load_digits(), load_data_set("digits").test()
    assert np.array_equal(ours.inputs[:, 0], theirs.images[::5])
    assert np.array_equal(ours.labels, theirs.target[::5])


def write_idx_files(folder):
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 3, 28, 28) + bytes(3 * 784)
        labels = struct.pack(">2I", 0x801, 3) + bytes([7, 8, 9])
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def test_a_damaged_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("UMBEL_DATA", str(tmp_path))
    write_idx_files(tmp_path / "mnist")
    images = tmp_path / "mnist" / "train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:-10])
    assert load_data_set("mnist").test().labels.tolist() == [7, 8, 9]
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte\.gz is damaged"):
        load_data_set("mnist").train()


def test_a_missing_set_is_downloaded_once(tmp_path, monkeypatch):
    from torchvision.datasets import MNIST

    write_idx_files(mirror := tmp_path / "mirror")
    files = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    monkeypatch.setattr(datasets, "SYSTEM_FOLDER", tmp_path)
    monkeypatch.setenv("UMBEL_DATA", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(MNIST, "resources", files)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        threading.Thread(target=server.serve_forever).start()
        try:
            assert len(load_data_set("mnist").train()) == 3
        finally:
            server.shutdown()
    assert len(load_data_set("mnist").test()) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with pytest.raises(InputError, match=r"put its four IDX files in \$UMBEL_DATA/mnist/"):
        load_data_set("mnist")


@given(
    scheme=st.sampled_from(["iid", "dirichlet", "shards"]),
    alpha=st.sampled_from([1e-9, 0.01, 0.5, 1e6]),
    clients=st.integers(1, 718),
    seed=st.integers(0, 1000),
)
def test_every_row_goes_to_exactly_one_client(scheme, alpha, clients, seed):
    changes = {"partition.scheme": scheme, "partition.clients": clients, "seed": seed}
    changes |= {"data.train_examples": 1437}
    if scheme == "dirichlet":
        changes["partition.alpha"] = alpha
    partition = Partition(experiment(changes), _digits())
    for shares, total in ((partition.train, 1437), (partition.test, 360)):
        assert sorted(torch.cat([shares[cid] for cid in range(clients)]).tolist()) == [
            *range(total)
        ]
    assert partition.train.sizes.min() >= 2


_digits = functools.cache(lambda: load_data_set("digits"))


def label_counts(settings):
    labels = np.random.default_rng(0).permutation(np.arange(6000) % 10)
    counts = np.zeros((settings.clients, 10))
    np.add.at(counts, (deal(labels, settings, np.random.default_rng(0)), labels), 1)
    return counts


def test_shards_give_each_client_two_labels_at_most():
    counts = label_counts(schema.ShardPartition(clients=100))
    assert set(counts.sum(1)) == {60}
    assert (counts > 0).sum(1).max() == 2


def test_a_smaller_alpha_is_more_skewed():
    def largest_share(alpha):
        return label_counts(schema.DirichletPartition(clients=10, alpha=alpha)).max(0).mean() / 600

    assert largest_share(0.01) > 0.9 > largest_share(0.5) > 0.25 > 0.11 > largest_share(1e4)


def test_clients_test_data_has_their_own_labels():
    data = _digits()
    partition = Partition(experiment({"partition.scheme": "shards"}), data)
    for cid in range(3):
        own = set(data.train_labels()[partition.train[cid]].tolist())
        assert set(data.test().labels[partition.test[cid]].tolist()) == own
        assert len(own) < 10


@pytest.mark.parametrize("scheme", ["iid", "dirichlet", "shards"])
def test_more_clients_than_rows_is_refused(scheme):
    with pytest.raises(InputError, match=r"partition\.clients: 241 clients need .* there are 240"):
        run_small({"partition.scheme": scheme, "partition.clients": 241})


def test_model_sizes():
    def size(model):
        return sum(weight.numel() for weight in model.parameters())

    assert size(models.lenet5((1, 28, 28), 10)) == 61_706
    assert size(models.mlp((1, 28, 28), 10, [200, 200])) == 199_210
    assert size(models.logistic((1, 28, 28), 10)) == 7_850
    assert models.lenet5((3, 32, 32), 7)(torch.zeros(2, 3, 32, 32)).shape == (2, 7)


def test_scores_are_means_over_examples_not_batches():
    model = torch.nn.Linear(6, 6, bias=False)
    torch.nn.init.eye_(model.weight)
    logits, labels = torch.arange(6.0).repeat(3, 1), torch.tensor([5, 1, 0])
    loss = logits[0].logsumexp(0).item() - 2
    assert evaluate(model, Examples(logits, labels), 2) == pytest.approx((3, loss, 1 / 3, 2 / 3))
