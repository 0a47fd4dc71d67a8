import ast
import json
import subprocess
import sys
import uuid

import numpy as np
import pytest

import ckptstore
from ckptstore import Average, History, Merge
from ckptstore.testing import check_strategy
from tests.core.helpers import REPOSITORY, record, scalars

ENDS = '''
from __future__ import annotations
from typing import Literal
from ckptstore import Average, History

def ends(history: History, *, tilt: float = 0.5, flip_over: bool = False,
         side: Literal["a", "b"] = "a", skip: int | None = None) -> Average:
    """Blend the first checkpoint with the last."""
    tilt = 1 - tilt if flip_over else tilt
    return Average([history[skip or 0], history[-1]], coefficients=[1 - tilt, tilt])
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with one strategy on the path."""

    def install(package, name, source, function="ends"):
        module, folder = f"plugin_{uuid.uuid4().hex}", tmp_path / package
        info = folder / f"{package}-1.dist-info"
        info.mkdir(parents=True)
        (folder / f"{module}.py").write_text(source)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            f"[ckptstore.strategies]\n{name} = {module}:{function}"
        )
        monkeypatch.syspath_prepend(folder)
        return module

    return install


def test_the_signature_gives_the_options_and_the_docstring_the_help(store, ckpt, install):
    install("mine", "ends", ENDS)
    record(store, "r", scalars(0, 5, 10))
    for args, expected in [([], 8), (["--flip-over"], 2), (["--skip", 1, "--side", "b"], 9)]:
        ckpt("ensemble", "--tilt", 0.8, "--strategy", "ends", *args, "-o", "out.npz")
        assert np.load("out.npz")["w"] == pytest.approx(expected)
    assert "--tilt FLOAT" in ckpt("ensemble", "--strategy=ends", "--help").stdout
    assert "Blend the first" in ckpt("strategies", "ends").stdout
    ckpt("ensemble", "--strategy", "ends", "--side", "c", code=2)
    ckpt("ensemble", "--strategy", "cs", "--tilt", 1, code=2)
    with pytest.raises(ckptstore.CkptError, match=r"no option 'tlit'\. It takes: tilt"):
        store.ensemble("ends", tlit=1)


@pytest.mark.parametrize("source", ["raise RuntimeError('boom')", "raise SystemExit(3)", "def ("])
def test_a_broken_plugin_harms_only_itself(store, ckpt, install, source):
    install("wreck", "ends", source)
    record(store, "r", scalars(1, 3))
    ckpt("ensemble", "--strategy", "cs")
    listing = ckpt("strategies", "--json")
    assert "cs" in [row["name"] for row in json.loads(listing.stdout)]
    assert "wreck cannot be loaded" in listing.stderr
    assert "wreck cannot be loaded" in ckpt("ensemble", "--strategy", "ends", code=1).stderr


@pytest.mark.parametrize("first", ["", "from __future__ import annotations"])
def test_annotations_may_name_what_only_a_type_checker_imports(install, first):
    source = f"""{first}
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from ckptstore import History, Holdout, Recipe
    from elsewhere import Count
def ends(of: list[History], holdout: Holdout | None, *, k: Count = 2, x: float = 1) -> Recipe: ...
"""
    install("mine", "ends", source)
    found = ckptstore.strategy("ends")
    assert (found.takes_runs, found.holdout_parameter, found.needs_data) == (True, "holdout", False)
    assert [option.type for option in found.options.values()] == [int, float]


def test_plugins_load_only_when_used(store, ckpt, install):
    module = install("mine", "ends", ENDS)
    record(store, "r", scalars(1, 3))
    ckpt("ensemble", "--strategy", "cs")
    assert module not in sys.modules


def test_a_clash_names_both_packages(ckpt, install):
    install("usurper", "cs", ENDS)
    assert "both ckptstore and usurper" in ckpt("ensemble", "--strategy", "cs", code=1).stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def ends(history): return 1 / 0", "'ends' of mine failed: ZeroDivisionError"),
        ("def ends(history): return list(history)", "returned list"),
        ("def ends(history, metric=1): pass", "option 'metric' is one of ckpt's own"),
    ],
)
def test_a_misbehaving_plugin_is_named(store, ckpt, install, source, message):
    install("mine", "ends", source)
    record(store, "r", scalars(1))
    assert message in ckpt("ensemble", "--strategy", "ends", code=1).stderr


def test_the_example_installs_and_works(store, ckpt, tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [*pip, "--target", tmp_path / "site", REPOSITORY / "plugins/example"], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    record(store, "r", scalars(-100, 1, 2, 6, 100))
    assert store.ensemble("trimmed").weights["w"] == 3
    check_strategy("trimmed")


def undocumented(history: History):
    return Average(history)


def fragile(history: History):
    """Needs three checkpoints, and does not say so."""
    return Average([history[2]])


def fickle(history: History):
    """Is not seeded."""
    return Average(history, np.random.default_rng().random(len(history)))


def mixing(history: History):
    """Depends on how weights fall into blocks."""
    return Merge(history, lambda block: block.mean(axis=0) / block.std())


@pytest.mark.parametrize(
    ("strategy", "complaint"),
    [
        (undocumented, "no docstring"),
        (fragile, "one checkpoint.*IndexError"),
        (fickle, "differently"),
        (mixing, "mixes columns"),
    ],
)
def test_check_strategy_finds_faults(strategy, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_strategy(strategy)


def test_the_built_ins_use_only_the_public_api():
    for path in (REPOSITORY / "plugins").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ckptstore":
                assert node.module == "ckptstore", path
                assert {alias.name for alias in node.names} <= set(ckptstore.__all__), path
            if isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_"), path


def test_every_public_name_loads():
    assert all(getattr(ckptstore, name).__name__ == name for name in ckptstore.__all__)
