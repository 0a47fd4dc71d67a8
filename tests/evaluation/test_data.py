import itertools

import numpy as np
import pytest

from ckptstore import CkptError
from ckptstore.data import open_data
from ckptstore.evaluation.factory_key import function_key
from ckptstore.functions import load_function
from ckptstore.samples import identify, identify_rows

X = np.arange(24, dtype=np.float32).reshape(12, 2)
Y = np.arange(12) % 3


class Reshuffling:
    def __init__(self, size=5):
        self.random, self.size = np.random.default_rng(size), size

    def __iter__(self):
        order = self.random.permutation(len(X))
        for start in range(0, len(X), self.size):
            rows = order[start : start + self.size]
            yield X[rows], Y[rows]


def test_a_reshuffling_data_set_keeps_labels_with_inputs_and_has_one_digest():
    first, second = open_data(Reshuffling()), open_data(Reshuffling(size=4))
    for data in (first, second):
        x = np.concatenate(list(data.inputs()))
        np.testing.assert_array_equal(x, np.concatenate(list(data.inputs(2))))
        np.testing.assert_array_equal(data.targets().y, x[:, 0] / 2 % 3)
    assert first.digest == second.digest
    np.testing.assert_array_equal(*(d.tensors()["x"][d.order] for d in (first, second)))


def test_the_digest_of_arrays_follows_values_order_shape_and_type():
    changed = X.copy()
    changed[7, 1] += 1
    variants = [X, changed, X[::-1], X.reshape(12, 2, 1), X.view(np.int32), [X, X], {"a": X}]
    assert len({open_data(x).digest for x in variants}) == len(variants)
    assert open_data((X.copy(), Y)).digest == open_data(X).digest


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (X, {"x"}),
        ((X, Y, Y + 1.0), {"x", "y", "sample_weight"}),
        (([X, X + 1], {"a": Y, "b": Y}), {"x_0", "x_1", "y_a", "y_b"}),
        ({"ids": X, "mask": X, "labels": Y}, {"x_ids", "x_mask", "y"}),
        ([(X[:5], Y[:5]), (X[5:], Y[5:])], {"x", "y"}),
        ((X.tolist(), Y.tolist()), {"x", "y"}),
    ],
)
def test_every_form_survives_being_saved(source, names, tmp_path):
    saved = open_data(source).tensors()
    assert set(saved) == names
    np.savez(tmp_path / "d.npz", **saved)
    for again in (saved, tmp_path / "d.npz"):
        np.testing.assert_equal(dict(open_data(again).tensors()), dict(saved))


def test_eleven_inputs_keep_their_order(tmp_path):
    np.savez(tmp_path / "x.npz", **{f"x_{i}": X + i for i in sorted(range(11), key=str)})
    [x] = open_data(tmp_path / "x.npz").inputs()
    assert [part[0, 0] for part in x] == list(range(11))


def test_text_is_saved_and_restored():
    words = np.array(["a b", "été".encode(), ""], dtype=object)
    [x] = open_data(open_data((words, Y[:3])).tensors()).inputs()
    assert x.tolist() == ["a b", "été", ""]


def test_identify_ignores_order_and_touches_no_data_set():
    assert identify((X, Y)) == identify((X[::-1], Y[::-1])) == open_data(Reshuffling()).identity
    assert identify((X[1:], Y[1:])) != identify((X, Y))
    once = iter(Reshuffling())
    assert identify(once) is None
    assert len(open_data(once)) == 12


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X, Y[:5]), r"one length.*x \(12, 2\), y \(5,\)"),
        ((X[:0], Y[:0]), "no samples"),
        ((X, Y, Y, Y), "found 4 parts"),
        (zip(X, Y, strict=True), "must be batched"),
        ([[1, 2], [3]], "array of numbers or text"),
        (7, "not int"),
        ("missing.npz", "cannot read arrays from missing.npz"),
        ("data.csv", "is an .npz"),
        ("data.py", "expected file.py:function"),
    ],
)
def test_bad_data_is_refused(source, message):
    with pytest.raises(CkptError, match=message):
        open_data(source)


def test_an_npz_with_other_names_or_pickles_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", images=X, y=Y)
    with pytest.raises(CkptError, match=r"holds images, y\. Expected x and y"):
        open_data(tmp_path / "a.npz")
    np.savez(tmp_path / "b.npz", x=np.array([{}], dtype=object))
    with pytest.raises(CkptError, match="cannot read"):
        open_data(tmp_path / "b.npz")


def test_a_data_set_without_end_is_refused():
    endless = type("Endless", (itertools.repeat,), {"num_batches": None})((X, Y))
    with pytest.raises(CkptError, match="for ever"):
        open_data(endless)


def test_functions_load_by_file_and_follow_edits(tmp_path):
    file, keys = tmp_path / "my data.py", set()
    for value in (1, 2):
        file.write_text(f"def f():\n    return [[{value}]], [0]\ndef bad():\n    1 / 0\n")
        assert next(open_data(f"{file}:f").inputs()).tolist() == [[value]]
        keys.add(function_key(f"{file}:f"))
    assert len(keys) == 2
    with pytest.raises(CkptError, match=r"no function 'g'\. It has: f, bad"):
        load_function(f"{file}:g")
    with pytest.raises(CkptError, match="ZeroDivisionError"):
        open_data(f"{file}:bad")


def test_a_factorys_key_follows_what_it_closes_over():
    def factory(activation):
        return lambda: np.array([activation])

    assert function_key(factory("relu")) == function_key(factory("relu"))
    assert function_key(factory("relu")) != function_key(factory("tanh"))


def test_a_class_with_annotations_has_one_key_wherever_it_lies_in_memory():
    def factory():
        class Net:
            width: int = 3

            def forward(self):
                return self.width

        return Net

    first, second = factory(), factory()
    assert function_key(first) == function_key(second)


def test_a_factorys_key_follows_the_settings_in_a_class():
    class Settings:
        activation = "relu"

    before = function_key(lambda: Settings.activation)
    assert function_key(lambda: Settings.activation) == before
    Settings.activation = "tanh"
    assert function_key(lambda: Settings.activation) != before


def test_a_factorys_key_sees_the_middle_of_an_array():
    def factory(table):
        return lambda: table

    tables = np.zeros(5000), np.zeros(5000), np.eye(1, 5000, 2500)[0]
    first, same, other = (function_key(factory(table)) for table in tables)
    assert first == same != other


def test_a_factorys_key_follows_the_modules_that_its_file_imports(tmp_path):
    files = {
        "model.py": "import numpy, sizes\ndef f():\n    from nets.small import Net\n",
        "sizes.py": "import model\nraise SystemExit\n",
        "nets/small.py": "from . import blocks\n",
        "nets/blocks/__init__.py": "from ..act import relu\n",
        "nets/act.py": "",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, text in files.items():
        before = function_key(f"{tmp_path}/model.py:f")
        (tmp_path / name).write_text(f"{text}edited = True\n")
        assert (function_key(f"{tmp_path}/model.py:f") == before) == (name == "unused.py")


@pytest.mark.parametrize("limit", ["_MOST_BATCHES", "_MOST_BYTES"])
def test_an_endless_generator_is_refused_and_a_long_data_set_is_not(monkeypatch, limit):
    monkeypatch.setattr(f"ckptstore.data.{limit}", 5)
    with pytest.raises(CkptError, match="may repeat for ever"):
        open_data((X, Y) for _ in itertools.count())
    assert len(open_data([(X, Y)] * 6)) == 72


def test_a_data_set_that_raises_or_changes_its_form_is_refused():
    with pytest.raises(CkptError, match="reading the data set raised ZeroDivisionError"):
        open_data((X, Y + 1 // n) for n in (1, 0))
    with pytest.raises(CkptError, match="found y, sample_weight in one but y in another"):
        open_data([(X, Y, Y), (X, Y)]).targets()


def test_rows_of_dicts_have_the_identity_of_their_arrays():
    rows = [{"ids": [n, n + 1], "label": n % 2} for n in range(6)]
    arrays = {"ids": np.array([row["ids"] for row in rows]), "labels": np.zeros(6)}
    assert identify_rows(rows) == identify_rows(rows[::-1]) == open_data(arrays).identity
    assert identify_rows([*rows, {"ids": [1]}]) not in (None, identify_rows(rows))
    assert identify_rows(iter(rows)) is None
