"""Scores against scikit-learn's, with an identity model: its inputs are its outputs."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax, xlog1py, xlogy
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from ckptstore import CkptError, Vote
from ckptstore.blueprint import Blueprint
from ckptstore.evaluation import multinomial
from ckptstore.evaluation.labelled import Labelled
from ckptstore.evaluation.predict import Outputs
from ckptstore.evaluation.rules import Tally, fit_stack, fit_weights
from ckptstore.evaluation.scores import Target, sample_terms
from ckptstore.evaluation.tasks import Head, Predicted, find_heads
from ckptstore.runtime import Runtime

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(60, 4)).astype(np.float32)
LABELS = np.arange(60) % 4


def scored(outputs, y, /, weights=None, facts=None, framework="keras", **runtime):
    outputs = outputs if isinstance(outputs, dict) else {"out": outputs}
    data = Labelled((next(iter(outputs.values())), y, weights))
    blueprint = Blueprint(framework, facts={"outputs": facts})
    predicted = data.interpret(Outputs(outputs, blueprint, {}), Runtime(**runtime), "identity")
    terms = sample_terms(data.targets, predicted.arrays)
    scores = {name: values.mean() for name, values in terms.items()}
    return SimpleNamespace(scores=scores, targets=data.targets)


def classified(y, p, weights=None):
    chosen = p.argmax(1) if p.ndim == 2 else p > 0.5
    labels = range(p.shape[1] if p.ndim == 2 else 2)
    return pytest.approx(
        {
            "log_loss": metrics.log_loss(y, p, sample_weight=weights, labels=labels),
            "accuracy": metrics.accuracy_score(y, chosen, sample_weight=weights),
        },
        rel=1e-5,
    )


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    classes=st.integers(2, 6),
    kind=st.sampled_from([np.asarray, softmax, log_softmax]),
    form=st.sampled_from(["flat", "column", "float", "one-hot"]),
    weighted=st.booleans(),
)
def test_multiclass(seed, classes, kind, form, weighted):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(30, classes)).astype(np.float32) * 2
    y, weights = random.integers(0, classes, 30), random.random(30) if weighted else None
    labels = {"flat": y, "column": y[:, None], "float": y * 1.0, "one-hot": np.eye(classes)[y]}
    outputs = logits if kind is np.asarray else kind(logits, axis=1)
    assert scored(outputs, labels[form], weights).scores == classified(
        y, softmax(logits, 1), weights
    )


def test_a_certain_mistake_is_clipped_as_scikit_learn_clips_it():
    p = np.eye(4, dtype=np.float32)[np.roll(LABELS, 1)]
    assert scored(p, LABELS).scores == classified(LABELS, p)


@pytest.mark.parametrize("shape", [(60,), (60, 1), (60, 4), (6, 5, 2, 1)])
@pytest.mark.parametrize("kind", ["probabilities", "logits", "log-probabilities"])
def test_binary_multilabel_and_binary_masks(shape, kind):
    logits = RANDOM.normal(size=shape).astype(np.float32)
    y, p, weights = RANDOM.random(shape) < 0.5, expit(logits), RANDOM.random(shape[0])
    outputs = {"probabilities": p, "logits": logits, "log-probabilities": np.log(p)}[kind]
    found = scored(outputs, y.squeeze(), weights, task="multilabel", outputs=kind).scores
    assert found == classified(y.ravel(), p.ravel(), weights.repeat(y[0].size))


@pytest.mark.parametrize("framework", ["keras", "torch"])
def test_per_pixel_with_weights_and_ignored_pixels(framework):
    logits = RANDOM.normal(size=(5, 3, 3, 3)).astype(np.float32)
    y, weights = RANDOM.integers(0, 3, (5, 3, 3)), RANDOM.random((5, 3, 3))
    y[0, 0] = -100
    outputs = logits if framework == "keras" else np.moveaxis(logits, -1, 1)
    kept = y >= 0
    expected = classified(y[kept], softmax(logits, -1)[kept], weights[kept])
    assert scored(outputs, y, weights, framework=framework).scores == expected


def test_a_causal_language_model_is_scored_on_the_next_token():
    logits, tokens = LOGITS.reshape(10, 6, 4), RANDOM.integers(0, 4, (10, 6))
    facts = [{"loss": "sparse_categorical_crossentropy", "from_logits": True, "shifted": True}]
    expected = classified(tokens[:, 1:].ravel(), softmax(logits[:, :-1], -1).reshape(-1, 4))
    assert scored(logits, tokens, facts=facts, framework="transformers").scores == expected


@pytest.mark.parametrize("columns", [1, 4])
def test_regression(columns):
    p, y, weights = LOGITS[:, :columns], RANDOM.normal(size=(60, columns)), RANDOM.random(60)
    assert scored(p, y.squeeze(), weights).scores == pytest.approx(
        {
            "mse": metrics.mean_squared_error(y, p, sample_weight=weights),
            "mae": metrics.mean_absolute_error(y, p, sample_weight=weights),
        }
    )


def test_several_outputs_add_up_by_their_loss_weights():
    facts = [
        {"loss": "sparse_categorical_crossentropy", "from_logits": True, "weight": 1.0},
        {"loss": "mean_squared_error", "weight": 0.25},
    ]
    y = {"size": np.ones(60), "kind": LABELS}
    scores = scored({"kind": LOGITS, "size": LOGITS[:, :1]}, y, facts=facts).scores
    log_loss = metrics.log_loss(LABELS, softmax(LOGITS, 1))
    mse = metrics.mean_squared_error(y["size"], LOGITS[:, 0])
    assert [scores[name] for name in ("loss", "kind_log_loss", "size_mse")] == pytest.approx(
        [log_loss + mse / 4, log_loss, mse], rel=1e-5
    )


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (LABELS + 1, {}, "whole numbers from 0 to 3, and found values from 1 to 4"),
        (LABELS - 1, {}, "found values from -1 to 2"),
        (LABELS / 2, {}, "whole numbers"),
        (np.eye(5)[LABELS], {}, r"shape \(60,\), or \(60, 4\) if one-hot, and found \(60, 5\)"),
        (np.ones((60, 4)), {"task": "multiclass"}, "--task multilabel"),
        (LABELS.astype(str), {"task": "multiclass"}, "expected finite numbers"),
        (np.full(60, np.nan), {}, "NaN"),
        (None, {}, "found inputs only"),
        ([LABELS, LABELS], {}, "outputs out, and found 2 arrays"),
        (LABELS, {"weights": -np.ones(60)}, "weights from -1 to -1"),
        (LABELS, {"weights": np.ones((60, 3))}, "expected sample weights of shape"),
        (LABELS, {"outputs": "probabilities"}, "--outputs logits"),
        (LABELS, {"task": "ranking"}, "--task is one of"),
        (
            np.eye(4)[LABELS] * 2,
            {"task": "multilabel"},
            "from 0 to 1, and found values from 0 to 2",
        ),
        (LABELS, {"task": "regression"}, r"shape \(60, 4\), and found \(60,\)"),
    ],
)
def test_bad_labels_are_refused(y, options, message):
    with pytest.raises(CkptError, match=message):
        scored(LOGITS, y, **options)


def test_without_labels_or_a_loss_nothing_is_guessed():
    with pytest.raises(CkptError, match="--task"):
        find_heads(Blueprint(), Runtime(), {"out": LOGITS})
    with pytest.raises(CkptError, match="--outputs"):
        find_heads(Blueprint(), Runtime(task="binary"), {"out": np.array([[0.3]])})


def voted(rule, task, members, shares=None):
    heads = (Head("out", task, "probabilities"),)
    shares = shares or (1 / len(members),) * len(members)
    tally = Tally(rule, shares, (None,) * len(members))
    return tally.combine(Predicted(heads, (np.array(m),)) for m in members).plain()


@settings(max_examples=30)
@given(seed=st.integers(0, 999), count=st.integers(1, 6))
def test_a_hard_vote_is_the_majority_with_ties_going_to_the_mean(seed, count):
    members = softmax(np.random.default_rng(seed).normal(size=(count, 50, 3)) * 3, -1)
    votes = np.eye(3)[members.argmax(-1)].sum(0)
    expected = np.where(votes == votes.max(1, keepdims=True), members.mean(0), -1).argmax(1)
    found = voted("hard", "multiclass", members)
    np.testing.assert_array_equal(found.argmax(1), expected)
    np.testing.assert_allclose(found.sum(1), 1, rtol=1e-6)
    yes, p = (members[..., 0] > 0.5).mean(0), members[..., 0].mean(0)
    expected = np.where(yes == 0.5, p, yes) > 0.5
    np.testing.assert_array_equal(voted("hard", "binary", members[..., 0]) > 0.5, expected)


def test_a_hard_vote_respects_a_narrow_weighted_majority_and_refuses_regression():
    assert voted("hard", "multiclass", [[[0.51, 0.49]], [[0, 1]]], (0.501, 0.499)).argmax() == 0
    with pytest.raises(CkptError, match="regression"):
        voted("hard", "regression", [[1.0], [2.0]])


@pytest.mark.parametrize("task", ["multiclass", "binary", "regression"])
def test_fitted_weights_match_a_grid_search(task):
    random = np.random.default_rng(3)
    signal = random.normal(size=(200, 3 if task == "multiclass" else 1)) * 2
    squash = {
        "multiclass": lambda z: softmax(z, 1),
        "binary": expit,
        "regression": lambda z: z / 1e4,
    }
    a, b = (squash[task](signal + random.normal(size=signal.shape) * s) for s in (1, 1.5))
    y = {"multiclass": signal.argmax(1), "binary": signal[:, 0] > 0, "regression": signal / 1e4}[
        task
    ]
    score = metrics.mean_squared_error if task == "regression" else metrics.log_loss
    best = min(np.linspace(0, 1, 51), key=lambda w: score(y, w * a + (1 - w) * b))
    weights = fit_weights(scored(a, y, task=task).targets, [(a,), (b,)])
    assert weights == pytest.approx([best, 1 - best], abs=0.011)


def test_a_stack_learns_to_ignore_a_useless_member_and_keeps_an_unseen_class():
    random = np.random.default_rng(4)
    y = random.integers(0, 2, 2000)
    good = softmax(3 * np.eye(3)[y] + random.normal(size=(2000, 3)), 1)
    useless = softmax(3 * random.normal(size=(2000, 3)), 1)
    [target] = scored(good[:1000], y[:1000]).targets.values()
    stack = fit_stack(target, [good[:1000], useless[:1000]])
    tally = Tally("stacked", (0.5, 0.5), (None, None), (stack,))
    p = tally.combine(Predicted((target.head,), (m[1000:],)) for m in (good, useless)).plain()
    assert p.shape == (1000, 3) and p[:, 2].max() > 1e-4
    losses = [metrics.log_loss(y[1000:], q, labels=range(3)) for q in (p, good[1000:])]
    assert losses[0] < losses[1]


def test_a_vote_refuses_bad_settings(store, weights):
    members = store.history("a")[:2]
    with pytest.raises(CkptError, match="negative"):
        Vote(members, [2, -1])
    with pytest.raises(CkptError, match="one of soft, weighted, hard, stacked"):
        Vote(members, rule="mean")
    with pytest.raises(CkptError, match="fitted first"):
        Vote(members, rule="stacked").predict(LOGITS)


def test_sample_weights_count_whatever_the_labels_memory_order():
    y = np.asfortranarray(np.zeros((2, 3, 2), int))
    target = Target.checked(Head("y", "multiclass"), (2, 3, 2, 2), y, np.array([1.0, 0.0]))
    p = np.broadcast_to(np.array([[0.5, 0.5], [0.1, 0.9]])[:, None, None], (2, 3, 2, 2))
    assert target.terms(p)["log_loss"].mean() == pytest.approx(np.log(2))


@pytest.mark.parametrize(("classes", "samples", "seed"), [(3, 40, 0), (5, 2000, 1), (12, 300, 2)])
def test_the_multinomial_fit_is_scikit_learns(classes, samples, seed):
    random = np.random.default_rng(seed)
    logits = 4 * random.normal(size=(samples, classes))
    y = np.r_[:classes, (logits + random.gumbel(size=logits.shape)).argmax(1)[classes:]]
    x = np.hstack([log_softmax(logits, 1), 0.1 * random.normal(size=(samples, 2 * classes))])
    x, weights = x - x.mean(0), random.random(samples) + 0.5
    kernel, bias = multinomial.fit(x.astype(np.float32), y, weights, classes)
    reference = LogisticRegression(solver="newton-cg", tol=1e-9).fit(x, y, sample_weight=weights)
    np.testing.assert_allclose(softmax(x @ kernel + bias, 1), reference.predict_proba(x), atol=5e-3)


@pytest.mark.parametrize("soft", [False, True])
def test_scores_of_many_pixels_are_those_of_the_flat_array(soft):
    random = np.random.default_rng(5)
    p, y = random.random((2, 9, 130, 130, 1), np.float32)
    y = y if soft else y.round()
    found = scored(p, y, task="binary", outputs="probabilities").scores
    expected = -(xlogy(y, p.astype(float)) + xlog1py(1 - y, -p.astype(float))).mean()
    assert found["log_loss"] == pytest.approx(expected, rel=1e-5)
    assert found["accuracy"] == pytest.approx(((p > 0.5) == (y > 0.5)).mean())
