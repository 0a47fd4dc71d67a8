import json
import re
import subprocess
import sys

import numpy as np
import pandas
import pytest
from scipy import stats

from ckptstore import Average, CkptError, History, Holdout, Strategy, Vote, registry
from ckptstore.comparison.estimates import gains
from ckptstore.data import open_data
from ckptstore.samples import identify
from tests.evaluation.linear import TRUTH, add, labelled, loss, mean, probabilities, ranked, record

TEST = labelled(400, seed=2)


def by_label(comparison):
    return {row.label: row for row in comparison.results}


def with_plugins(monkeypatch, *functions):
    strategies = [Strategy.of(function, function.__name__) for function in functions]
    monkeypatch.setattr(registry, "available", lambda: (strategies, {"gone": "it cannot load"}))


def test_rows_equal_a_plain_loop_and_no_weights_run_twice(store, weights, val, meter):
    comparison = store.compare(data=val, test=TEST)
    rows, order = by_label(comparison), ranked(weights, val)
    for (x, y), half in ((val, "validation"), (TEST, "test")):
        single = loss(probabilities(weights[order[0]], x), y)
        assert getattr(rows["best"], half)["log_loss"] == pytest.approx(single)
        for k in (2, 3, 5, 8):
            smooth = loss(probabilities(mean(weights, order[:k]), x), y)
            vote = loss(np.mean([probabilities(weights[e], x) for e in order[:k]], 0), y)
            assert getattr(rows[f"cs -k {k}"], half)["log_loss"] == pytest.approx(smooth)
            assert getattr(rows[f"ce -k {k}"], half)["log_loss"] == pytest.approx(vote)
    assert rows["ce -k 8"].test_gain.value == pytest.approx(1 - vote / single, rel=1e-4)
    assert (rows["cs -k 5"].cost, rows["ce -k 5"].cost) == (1, 5)
    assert comparison.winner.validation["log_loss"] == pytest.approx(
        min(row.validation["log_loss"] for row in rows.values())
    )
    assert {"lks", "swa", "ema", "median", "greedy", "soup"} < {r.strategy for r in rows.values()}
    assert set(comparison.skipped) == {"boost", "rie", "snapshot"}
    assert meter.built == 1
    # Only the soup is loaded again, for the test data, once it is known to be the one.
    assert len(meter.loaded) - len(set(meter.loaded)) <= 1
    assert store.compare(data=val, test=TEST).rows() == comparison.rows()
    assert meter.built == 1


def test_test_data_chooses_nothing(store, weights, val):
    misleading = (TEST[0], (TEST[1] + 1) % 4)
    plain, tested = store.compare(data=val), store.compare(data=val, test=misleading)
    assert [row.label for row in plain.results] == [row.label for row in tested.results]


def test_what_is_fitted_is_scored_on_samples_that_it_did_not_see(store, weights, val, monkeypatch):
    sizes = []

    def peek(history: History, holdout: Holdout | None = None):
        sizes.append(len(holdout.labels))
        # Whatever saw all the data gets the best checkpoint; the folds get the worst.
        return Average([history.best(8)[0 if len(holdout) == 300 else -1]])

    with_plugins(monkeypatch, peek)
    row = by_label(store.compare(data=val))["peek"]
    assert sizes == [300] + [240] * 5 and row.cross_fitted
    worst = weights[ranked(weights, val)[-1]]
    assert row.validation["log_loss"] == pytest.approx(loss(probabilities(worst, val[0]), val[1]))


def test_a_stacked_votes_reported_score_is_worse_than_its_fit(store, weights, val):
    row = by_label(store.compare(data=val, strategies="ce"))["ce -k 5 --vote stacked"]
    assert row.validation["log_loss"] > loss(row.recipe.predict(val[0]), val[1]) + 0.01


def test_a_strategy_that_fails_costs_only_its_row(store, weights, val, monkeypatch):
    def raises(history):
        raise RuntimeError("oops")

    def overflows(history):
        return Average(history[:3], [1e300, -1e300, 1])

    def demands(history, *, x):
        return Average(history)

    def ends(history):
        return Vote([history[0], history[-1]])

    with_plugins(monkeypatch, raises, overflows, demands, ends)
    comparison = store.compare(data=val)
    assert set(by_label(comparison)) == {"best", "ends"}
    assert set(comparison.skipped) == {"gone", "raises", "overflows", "demands"}
    assert "oops" in comparison.skipped["raises"]


def test_it_says_when_nothing_beats_the_single_checkpoint(store, val, meter):
    with store.record("a") as run:
        for epoch, scale in enumerate([-2, -3, 1], 1):
            add(run, np.float32(scale * TRUTH), val, epoch)
    comparison = store.compare(data=val, strategies=["cs", "swa", "greedy", "soup"])
    assert comparison.winner is comparison.one_model is comparison.baseline
    assert comparison.verdict == ["Nothing beats the single checkpoint a:3 on the validation data."]


def test_it_notices_a_loss_that_is_not_reproduced(store, weights, val):
    assert store.compare(data=val, strategies=[]).notes == ()
    [note] = store.compare(data=(val[0] / 255, val[1]), strategies=[]).notes
    assert "does not reproduce its recorded val_loss" in note


def test_accuracy_decides_when_it_is_the_metric(store, weights, val):
    comparison = store.compare(data=val, metric="val_accuracy", strategies=["cs", "ce"])
    assert "ce -k 5 --vote hard" in by_label(comparison)
    accuracies = [row.validation["accuracy"] for row in comparison.results]
    assert comparison.winner.validation["accuracy"] == pytest.approx(max(accuracies))


def test_several_runs_add_rie_and_pooled_rows(store, val, meter):
    for seed in (1, 2, 3):
        record(store, f"r{seed}", val, epochs=5, seed=seed)
    comparison = store.compare("r*", data=val, k=[2, 5])
    assert {"rie", "rie --each cs -k 5", "greedy -k 5 (all runs)"} < set(by_label(comparison))
    assert comparison.notes == ()


@pytest.mark.parametrize("identified", [True, False])
def test_folds_are_never_judged_on_each_others_data(store, meter, identified):
    folds = [labelled(60, seed) for seed in (11, 12, 13)]
    for number, fold in enumerate(folds):
        known = {"validated_on": identify(fold), "validation": open_data(fold).tensors()}
        record(store, f"f{number}", fold, epochs=4, seed=number + 1, **known if identified else {})
    options = {"k": 2, "strategies": ["ce", "rie"]}
    comparison = store.compare("f*", data=folds[1], **options)
    assert [run[0].run for run in comparison.runs] == ["f1"]
    assert "may have trained on this" in comparison.notes[0]
    if identified:
        assert [run[0].run for run in store.compare("f*", **options).runs] == ["f2"]
        comparison = store.compare("f*", data=TEST, **options)
        assert "rie" in by_label(comparison) and not any(row.pooled for row in comparison.results)
        with pytest.raises(CkptError, match="validated on different data"):
            store.ensemble("rie", "f*", vote="weighted")


def test_a_run_without_metrics_is_compared_with_its_last_checkpoint(store, val, meter):
    with store.record("a") as run:
        for epoch in (1, 2, 3):
            run.add({"w": np.float32(TRUTH * epoch)}, epoch=epoch)
    comparison = store.compare(data=val)
    assert comparison.baseline.recipe.latest.epoch == 3
    assert {"last", "swa", "ema", "greedy", "soup"} <= {r.strategy for r in comparison.results}
    assert by_label(comparison)["greedy -k 3"].recipe.predict(val[0]).sum() == pytest.approx(300)


def test_bad_test_data_is_refused_after_one_model(store, weights, val, meter):
    with pytest.raises(CkptError, match="from 0 to 3, and found values from 1 to 4"):
        store.compare(data=val, test=(TEST[0], TEST[1] + 1))
    assert len(meter.loaded) == 1


@pytest.mark.parametrize("size", [500, 20_000])
def test_intervals_are_paired_and_match_the_normal_ones(size):
    random = np.random.default_rng(0)
    single = random.exponential(size=size)
    better = 0.05 + 0.1 * random.normal(size=size)
    _, gain = gains([single, single - better])
    expected = np.array(stats.norm.interval(0.95, better.mean(), stats.sem(better))) / single.mean()
    assert [gain.low, gain.high] == pytest.approx(expected, abs=0.05 * np.ptp(expected))


def test_the_command_its_json_and_its_exports(ckpt, store, weights, val, tmp_path):
    np.savez("val.npz", x=val[0], y=val[1])
    assert "--data" in ckpt("compare", code=1).stderr
    ckpt("compare", "--data", "val.npz", "-k", "2,x", code=2)
    result = ckpt("compare", "--data", "val.npz", "--one-model", "-o", "m.npz")
    assert "Winner: " in result.stdout and "Wrote m.npz" in result.stdout
    np.testing.assert_array_equal(
        np.load("m.npz")["w"], store.compare(data=val).one_model.recipe.weights["w"]
    )
    # In a process without the stand-in framework, any model run would fail.
    script = (
        "import sys; from ckptstore.cli import main; "
        "main('compare --data val.npz --test val.npz --json'.split(), standalone_mode=False); "
        "assert not {'keras', 'torch', 'tensorflow'} & set(sys.modules)"
    )
    again = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    payload = json.loads(again.stdout)
    assert payload["winner"] == payload["rows"][0]["strategy"]
    assert set(payload["rows"][0]["test"]) == {"log_loss", "accuracy"}
    assert "confirms nothing" in again.stderr


def test_predict_command(ckpt, weights, val):
    np.save("x.npy", TEST[0])
    ckpt("predict", "--strategy", "ce", "-k", 2, "--input", "x.npy", "-o", "p.npy")
    expected = np.mean([probabilities(weights[e], TEST[0]) for e in ranked(weights, val)[:2]], 0)
    np.testing.assert_allclose(np.load("p.npy"), expected, atol=1e-6)
    ckpt("predict", "--strategy", "ce", "--input", "x.npy", "-o", "x.npy", code=2)
    ckpt("predict", "--strategy", "ce", "--input", "x.npy", "-o", "p.csv", code=2)


def test_the_report_stands_alone_and_keeps_names_as_text(store, val, meter, tmp_path):
    record(store, "<script>x</script>", val)
    comparison = store.compare(data=val, test=TEST, k=[2, 3])
    page = comparison.report(tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count('<svg class="chart"') == 3
    for text in (page, comparison._repr_html_()):
        assert "&lt;script&gt;" in text and not re.search("<script|http|src=|href=", text)
    frame = pandas.DataFrame(comparison.rows())
    assert len(frame) == len(comparison.results) and frame["val_log_loss"].idxmin() == 0


def test_a_strategy_that_looks_at_part_of_the_holdout_is_cross_fitted(
    store, weights, val, monkeypatch
):
    def peek(history, holdout: Holdout):
        return Average([min(history, key=holdout.part(slice(50)).loss)])

    monkeypatch.setattr(registry, "available", lambda: ([Strategy.of(peek, "peek")], {}))
    assert by_label(store.compare(data=val))["peek"].cross_fitted
