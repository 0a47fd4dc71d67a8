"""A torch model records no loss, so what it predicts is learnt from labelled data."""

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader, Subset, TensorDataset

import ckptstore
from ckptstore.samples import identify
from tests.evaluation.linear import loss, noisy, probabilities

FACTORY = "import torch\ndef build():\n    return torch.nn.Linear(16, 4, bias=False)\n"


@pytest.fixture
def model(store, val, tmp_path):
    module = torch.nn.Linear(16, 4, bias=False)
    with store.record("t") as run:
        for epoch, w in noisy(3, 5).items():
            module.weight.data = torch.tensor(w.T.copy())
            metrics = {"val_loss": loss(probabilities(w, val[0]), val[1])}
            run.add(module, epoch=epoch, metrics=metrics)
    (tmp_path / "net.py").write_text(FACTORY)
    return f"{tmp_path / 'net.py'}:build"


def test_a_vote_from_compare_predicts_and_exports_as_a_folder(store, val, model, tmp_path):
    loader = DataLoader(TensorDataset(*map(torch.tensor, val)), batch_size=64, shuffle=True)
    comparison = store.compare(data=loader, model=model, k=3, strategies="ce")
    assert comparison.notes == ()
    vote = next(row.recipe for row in comparison.results if row.label == "ce -k 3")
    expected = np.mean([probabilities(w, val[0]) for w in noisy(3, 5).values()], 0)
    assert_allclose(vote.predict(val[0]), expected, atol=1e-6)
    saved = ckptstore.load_vote(vote.save(tmp_path / "vote"), model)
    assert [path.name for path in saved.members] == [f"member-{n}.pt" for n in (1, 2, 3)]
    assert_allclose(saved.predict(val[0]), expected, atol=1e-6)
    with pytest.raises(ckptstore.CkptError, match="--task"):
        store.ensemble("ce", model=model).predict(val[0])


def test_folds_of_a_data_loader_are_told_apart(val):
    whole = TensorDataset(*map(torch.tensor, val))
    first, again, other = (identify(DataLoader(Subset(whole, r))) for r in ([0, 1], [1, 0], [2, 3]))
    assert first == again == identify(val[0][:2]) != other


def test_dask_workers_read_the_store_and_give_the_local_scores(store, val, model):
    local = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(**local, dashboard_address=None) as cluster, Client(cluster) as client:
        executor = client.get_executor(pure=False)
        options = {"k": 3, "strategies": ["median", "cs", "greedy"]}
        comparison = store.compare(data=val, model=model, executor=executor, **options)
        assert client.run(lambda: "torch" in __import__("sys").modules).popitem()[1]
    weights = list(noisy(3, 5).values())
    scores = {row.strategy: row.validation["log_loss"] for row in comparison.results}
    for name, combine in {"cs": np.mean, "median": np.median}.items():
        expected = loss(probabilities(combine(weights, 0), val[0]), val[1])
        assert scores[name] == pytest.approx(expected, 1e-5)


def test_nothing_beats_a_perfect_baseline_whatever_the_sample_weights(store):
    def build():
        return torch.nn.Linear(2, 2, bias=False)

    y = np.arange(60) % 2
    with store.record() as run:
        for scale, accuracy in ((2, 1), (-6, 0)):
            (model := build()).weight.data = scale * torch.eye(2)
            run.add(model, metrics={"val_accuracy": accuracy})
    for seed in range(12):
        data = (np.eye(2, dtype="f4")[y], y, np.random.default_rng(seed).uniform(0.5, 2, 60))
        found = store.compare(data=data, model=build, metric="val_accuracy", strategies="cs", k=2)
        assert found.winner.validation["accuracy"] == pytest.approx(1)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_vote_finds_the_classes_of_a_sequence_on_its_second_axis(store, tmp_path, labelled):
    def build():
        last = [] if labelled else [torch.nn.LogSoftmax(1)]
        return torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), *last)

    torch.manual_seed(0)
    x, members = torch.randn(8, 2, 5), [build(), build()]
    with store.record() as run:
        for member in members:
            run.add(member, metrics={"val_loss": 1})
    data = (x, torch.randint(3, (8, 5))) if labelled else None
    vote = store.ensemble("ce", k=2, model=build, data=data, task="multiclass")
    expected = sum(member(x).softmax(1) for member in members).detach() / 2
    assert_allclose(vote.predict(x), expected, atol=1e-6)
    saved = ckptstore.load_vote(vote.save(tmp_path / "vote"), build)
    assert_allclose(saved.predict(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    "words",
    [
        "compare --data v.npz -o v.npz",
        "compare --data w.npz --test v.npz --report ./v.npz",
        "ensemble -s soup --data v.npz -o v.npz",
        "predict -s cs --recalibrate v.npz --input w.npz -o v.npz",
        "predict -s cs --input v.npz -o v.npz",
    ],
)
def test_no_output_replaces_an_input(ckpt, val, model, tmp_path, words):
    for name in "vw":
        np.savez(tmp_path / name, x=val[0], y=val[1])
    assert "overwrite an input" in ckpt(*words.split(), "--model", model, code=2).stderr
    assert_allclose(np.load(tmp_path / "v.npz")["x"], val[0])
