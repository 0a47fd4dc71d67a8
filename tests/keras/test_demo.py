import json

import keras
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import ckptstore


def test_the_demo_reports_held_out_scores_from_a_store_of_its_own(ckpt, store, tmp_path):
    report = json.loads(ckpt("demo", "--json").stdout)
    assert store.runs() == []
    own = ckptstore.open(tmp_path / "ckpt-demo")
    assert len(own.history("digits")) == 30
    x, y = load_digits(return_X_y=True)
    _, x, _, y = train_test_split(x / 16, y, test_size=500, stratify=y, random_state=0)
    for when, strategy in (("before", "best"), ("after", "cs")):
        model = keras.saving.load_model(own.ensemble(strategy).save(tmp_path / "m.keras"))
        assert report[when]["log_loss"] == pytest.approx(log_loss(y, model(x).numpy()), rel=1e-4)
        assert report[when]["accuracy"] > 0.9
