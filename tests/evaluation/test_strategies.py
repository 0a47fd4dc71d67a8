"""Each strategy against a plain NumPy calculation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ckptstore import CkptError, Holdout, NotApplicableError, Vote, strategy
from ckptstore.blueprint import Blueprint
from tests.evaluation.linear import add, labelled, loss, mean, noisy, probabilities, ranked, record

X, _ = labelled(40, seed=9)


def assert_votes(recipe, members, shares=None):
    expected = np.average([probabilities(w, X) for w in members], 0, shares)
    assert_allclose(recipe.predict(X), expected, atol=1e-6)


def test_ce_builds_one_model_and_streams_batches(store, weights, val, meter):
    vote = store.ensemble("ce", k=3, batch_size=16)
    assert meter.built == 0
    assert_votes(vote, [weights[epoch] for epoch in ranked(weights, val)[:3]])
    assert (meter.built, len(meter.loaded), meter.batches) == (1, 3, [16, 16, 8] * 3)


def test_rie_and_rie_of_smoothed_runs(store, val, meter):
    runs = [record(store, f"r{seed}", val, epochs=5, seed=seed) for seed in (1, 2, 3)]
    assert_votes(store.ensemble("rie", "r*"), [w[ranked(w, val)[0]] for w in runs])
    assert_votes(
        store.ensemble("rie", "r*", each="cs", k=2), [mean(w, ranked(w, val)[:2]) for w in runs]
    )
    nested = store.ensemble("rie", "r*", each="ce", k=2)
    assert_votes(nested, [w[epoch] for w in runs for epoch in ranked(w, val)[:2]])


def test_snapshot_takes_the_best_of_the_last_cycles(store, val, meter):
    w = record(store, "a", val, epochs=9, cycle=3)
    bests = [ranked({e: w[e] for e in cycle}, val)[0] for cycle in ((4, 5, 6), (7, 8, 9))]
    assert_votes(store.ensemble("snapshot", k=2), [w[epoch] for epoch in bests])


def test_snapshot_takes_the_ends_of_cycles_without_a_metric(store):
    with store.record("a") as run:
        for epoch, w in noisy(4, 0).items():
            if epoch == 3:
                run.new_cycle()
            run.add({"w": w}, epoch=epoch)
    assert [member.epoch for member in store.ensemble("snapshot").members] == [2, 4]


def test_boost_weights_each_rounds_most_accurate_checkpoint_by_beta(store, val, meter):
    w, accuracies = noisy(4, 0), [0.6, 0.7, 0.9, 0.8]
    with store.record("a") as run:
        for epoch, accuracy in enumerate(accuracies, 1):
            if epoch == 3:
                run.new_cycle()
            add(run, w[epoch], val, epoch, val_accuracy=accuracy, boost_beta=epoch / 10)
    assert_votes(store.ensemble("boost"), [w[2], w[3]], [0.2, 0.3])


def test_boost_needs_rounds(store, weights):
    with pytest.raises(NotApplicableError, match="snapshot_boost"):
        store.ensemble("boost")


def test_greedy(store, weights, val, meter):
    p = {epoch: probabilities(weights[epoch], val[0]) for epoch in ranked(weights, val)}

    def loss_of(epochs):
        return loss(np.mean([p[epoch] for epoch in epochs], 0), val[1])

    chosen = []
    for _ in range(12):
        chosen.append(min(p, key=lambda epoch: loss_of([*chosen, epoch])))
    chosen = min((chosen[:count] for count in range(1, 13)), key=loss_of)
    assert len(set(chosen)) < len(chosen)
    vote = store.ensemble("greedy", data=val, rounds=12)
    assert len(meter.loaded) == len(weights)
    assert_votes(vote, [weights[epoch] for epoch in chosen])


@pytest.mark.parametrize("metric", ["val_loss", "val_accuracy"])
@pytest.mark.parametrize("others", [1, 3])
def test_many_votes_at_once_score_as_each_does_alone(store, weights, val, metric, others):
    history, random = store.history(metric=metric), np.random.default_rng(0)
    rows = random.integers(0, 300, 200)
    holdout = Holdout(history, val).part(rows)
    drawn = [[0, 1, 1, *random.integers(0, len(history), others)] for _ in range(6)]
    expected = []
    for numbers in drawn:
        p = np.mean([probabilities(weights[history[n].epoch], val[0][rows]) for n in numbers], 0)
        y = val[1][rows]
        expected.append(loss(p, y) if metric == "val_loss" else np.mean(p.argmax(1) != y))
    votes = [Vote(history[n] for n in numbers) for numbers in drawn]
    assert holdout.losses(votes) == pytest.approx(expected, rel=1e-5)
    assert holdout.losses([votes[0], history[0]])[0] == pytest.approx(expected[0], rel=1e-5)
    assert holdout.losses([]) == []


def test_many_narrow_rows_are_predicted_in_few_batches(store, weights, meter):
    store.ensemble("best").predict(np.zeros((200_000, 16), np.float32))
    assert sum(meter.batches) == 200_000 and len(meter.batches) < 200


def test_soup(store, weights, val):
    def loss_of(epochs):
        return loss(probabilities(mean(weights, epochs), val[0]), val[1])

    kept, *others = ranked(weights, val)
    kept = [kept]
    for epoch in others:
        kept += [epoch] * bool(loss_of([*kept, epoch]) < loss_of(kept))
    assert 1 < len(kept) < len(weights)
    np.testing.assert_array_equal(
        store.ensemble("soup", data=val).weights["w"], mean(weights, kept)
    )


def test_auto_is_the_winner_of_compare(store, weights, val):
    winner = store.compare(data=val).winner
    recipe = store.ensemble("auto", data=val)
    assert recipe.checkpoints == winner.recipe.checkpoints
    assert type(recipe) is type(winner.recipe)


def test_a_weighted_vote_beats_the_equal_one_on_its_data(store, weights, val):
    equal, fitted = (store.ensemble("ce", data=val, vote=rule) for rule in ("soft", "weighted"))
    assert min(fitted.coefficients) >= 0 and sum(fitted.coefficients) == pytest.approx(1)
    assert_votes(fitted, [weights[member.epoch] for member in fitted.members], fitted.coefficients)
    assert loss(fitted.predict(val[0]), val[1]) < loss(equal.predict(val[0]), val[1])


@pytest.mark.parametrize("options", [{"strategy": "soup"}, {"strategy": "ce", "vote": "stacked"}])
def test_what_needs_data_asks_for_it(store, weights, options):
    with pytest.raises(CkptError, match="--data"):
        store.ensemble(**options)


def test_snapshot_leaves_out_a_cycle_that_diverged(store):
    with store.record("a") as run:
        for epoch, w in noisy(3, 0).items():
            run.new_cycle()
            run.add({"w": w}, epoch=epoch, metrics={"val_loss": np.nan if epoch == 3 else 1.0})
    assert [member.epoch for member in store.ensemble("snapshot", k=2).members] == [1, 2]


def test_a_vote_reads_each_runs_outputs_for_what_they_are(store, val, meter, monkeypatch):
    """With a loss of the user's own, only the data tells logits from probabilities."""
    w = noisy(2, 0)
    for epoch, name in enumerate(("logits", "softmax"), 1):
        with store.record(name) as run:
            add(run, w[epoch], val, 1, Blueprint(facts={"last layer": name}))

    def predict(self, batches):
        squashed = self.blueprint.facts["last layer"] == "softmax"
        return [{"y": probabilities(self.w, x) if squashed else x @ self.w} for x in batches]

    monkeypatch.setattr("tests.evaluation.linear._Runner.predict", predict)
    vote = store.ensemble("rie", "*", data=val, vote="weighted")
    assert min(vote.coefficients) > 0.1
    assert_votes(vote, w.values(), vote.coefficients)
    vote = store.ensemble("greedy", "*", data=val)
    assert_votes(vote, [member.weights["w"] for member in vote.members], vote.coefficients)


def test_auto_does_not_recalibrate_a_checkpoint_that_won_as_it_is(store, val, meter, monkeypatch):
    w = record(store, "a", val, epochs=1)

    def harmful(self, batches):
        return {"w": -self.w}

    monkeypatch.setattr("tests.evaluation.linear._Runner.recalibrate", harmful, raising=False)
    monkeypatch.setattr("ckptstore.registry.available", lambda: ([strategy("cs")], {}))
    recipe = store.ensemble("auto", data=val, recalibrate=iter([val]))
    np.testing.assert_array_equal(recipe.weights["w"], w[1])
    recipe = store.ensemble("rie", data=val, each="cs", vote="weighted", recalibrate=iter([val]))
    np.testing.assert_array_equal(recipe.members[0].weights["w"], -w[1])
