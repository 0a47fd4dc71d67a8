import numpy as np
import pytest

from ckptstore.samples import identify
from tests.evaluation.linear import TRUTH, add, labelled, loss, noisy, probabilities, record


def test_new_data_for_folds_is_not_blamed_for_giving_other_losses(store, meter):
    for seed in (1, 2):
        record(store, f"f{seed}", labelled(60, seed), epochs=2, seed=seed, validated_on=f"h{seed}")
    new = labelled(200, 3)
    assert store.compare("f*", data=new, strategies=["rie"]).notes == (
        "the runs were validated on different data, so checkpoints are chosen within each.",
    )
    assert "does not reproduce" in store.compare("f1", data=new, strategies=[]).notes[0]


@pytest.mark.parametrize(("then", "now"), [("float32", "float64"), ("uint8", "float32")])
def test_a_fold_is_known_in_another_number_type(store, meter, then, now):
    folds = [(np.rint(abs(x)), y) for x, y in (labelled(60, 1), labelled(60, 2))]
    for number, (x, y) in enumerate(folds):
        with store.record(f"f{number}") as run:
            run.validated_on = identify((x.astype(then), y))
            add(run, noisy(1, number)[1], (x, y), 1, val_loss=9.0)
    x, y = folds[0]
    assert [run[0].run for run in store.compare("f*", data=(x.astype(now), y)).runs] == ["f0"]


def test_a_fold_is_known_by_its_regularised_loss(store):
    keras = pytest.importorskip("keras")
    random = np.random.default_rng(0)
    x, y = random.normal(size=(40, 3)), random.normal(size=(40, 1))
    with store.autorecord("f"):
        for held in (np.arange(40) < 20, np.arange(40) >= 20):
            dense = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.5))
            model = keras.Sequential([keras.Input((3,)), dense])
            model.compile("sgd", "mse")
            model.fit(x[~held], y[~held], validation_data=(x[held], y[held]), verbose=0)
    rounded = x[:20].astype(np.float32), y[:20]  # no cast brings the recorded hash back
    comparison = store.compare("f*", data=rounded, strategies=["rie"])
    assert [run[0].run for run in comparison.runs] == ["f"]
    assert not any("does not reproduce" in note for note in comparison.notes)
    [note] = store.compare("f", data=(x[:20], y[:20] + 9), strategies=[]).notes
    assert "does not reproduce" in note


def test_folds_of_one_model_object_are_compared_on_the_latest(store, meter):
    folds = [labelled(60, seed) for seed in (1, 2)]
    with store.record("f") as run:
        for number, fold in enumerate(folds):
            run.new_cycle()
            run.validated_on = identify(fold)
            for epoch, w in noisy(3, number).items():
                add(run, w, fold, 3 * number + epoch)
    comparison = store.compare(data=folds[1], k=5)
    used = {c.epoch for row in comparison.results for c, _ in row.recipe.checkpoints}
    assert used == {4, 5, 6}
    assert "changed between fits" in comparison.notes[0]


def test_a_fold_is_known_by_a_close_loss_that_the_others_undercut(store, meter):
    fold = labelled(60, 1)
    for name, w, drift in (("f0", 0.3 * TRUTH, 1.005), ("f1", TRUTH, 1.4)):
        with store.record(name) as run:
            add(
                run,
                w.astype("float32"),
                fold,
                1,
                val_loss=drift * loss(probabilities(w, fold[0]), fold[1]),
            )
    assert [run[0].run for run in store.compare("f*", data=fold, strategies=[]).runs] == ["f0"]


def test_a_recorded_loss_that_is_not_reproduced_does_not_choose_the_baseline(store, meter):
    val = labelled(60, 1)
    for name, w, metrics in (
        ("f0", 0.3 * TRUTH, {"val_loss": 0.01}),
        ("f1", TRUTH, {"val_loss": 5.0}),
    ):
        with store.record(name) as run:
            add(run, w.astype("float32"), val, 1, **metrics)
    assert store.compare("f*", data=val, strategies=[]).baseline.recipe.latest.run == "f1"


def test_an_identity_is_the_one_that_stored_runs_hold():
    rows = np.arange(70_000)
    mixed = [rows[:9].reshape(3, 3).T, np.array(["a", "bé", ""]), np.zeros((3, 0))]
    assert identify((mixed,)) == "cf12771013ab0de7395d5c8147a053ec"
    many = np.stack([rows, rows % 7], 1).astype("f4")
    assert identify((many[::-1],)) == "76bc33e77300f0bc9552fb05639776f6"
