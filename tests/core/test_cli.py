import json
import math
import os
import subprocess
import sys

import click
import numpy as np
import pytest
from click.shell_completion import ShellComplete

from ckptstore.cli import main
from tests.core.helpers import record, scalars

COMMANDS = main.list_commands(click.Context(main))


@pytest.fixture
def cnn(store):
    return record(store, "cnn", scalars(1, 2, 3, 4), [0.9, 0.2, math.nan, 0.4])


def parsed(result):
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_ls(ckpt, cnn):
    assert [row["run"] for row in parsed(ckpt("ls", "--json"))] == ["cnn"]
    rows = parsed(ckpt("ls", "cnn", "--json"))
    assert [(r["run"], r["epoch"], r["step"], r["metrics"]) for r in rows[1:3]] == [
        ("cnn", 2, None, {"val_loss": 0.2}),
        ("cnn", 3, None, {"val_loss": None}),
    ]
    assert [row["epoch"] for row in parsed(ckpt("ls", "cnn", "--best", 2, "--json"))] == [2, 4]
    assert [row["epoch"] for row in parsed(ckpt("ls", "--last", 1, "--json"))] == [4]
    text = ckpt("ls", "cnn").stdout
    assert "2    0.2000  best" in text
    assert "0.2000 |   @" in text


def test_show_and_export(ckpt, cnn):
    shown = parsed(ckpt("show", "cnn:best", "--json"))
    assert (shown["epoch"], shown["tensors"][0]["dtype"]) == (2, "float32")
    assert "w     float32  (1,)" in ckpt("show", "cnn:1").stdout
    ckpt("export", "cnn:last", "-o", "last.npz")
    assert np.load("last.npz")["w"] == 4


def test_ensemble_says_which_run_and_never_overwrites_by_itself(ckpt, cnn):
    first, second = (ckpt("ensemble", "--strategy", "cs", "-k", 2, "--json") for _ in range(2))
    assert "using run 'cnn'" in first.stderr
    assert [parsed(result)["output"] for result in (first, second)] == [
        "cnn-cs.npz",
        "cnn-cs-2.npz",
    ]
    assert [(m["epoch"], m["coefficient"]) for m in parsed(first)["members"]] == [
        (2, 0.5),
        (4, 0.5),
    ]
    assert np.load("cnn-cs.npz")["w"] == 3


def test_a_dry_run_writes_nothing(ckpt, cnn):
    assert (
        parsed(ckpt("ensemble", "-s", "cs", "--dry-run", "-o", "x.npz", "--json"))["output"] is None
    )
    assert os.listdir() == ["store"]


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("ls nope", 1, "no run 'nope'. The store has: 'cnn'"),
        ("ls cnn --metric acc", 1, "It has: val_loss"),
        ("ls --store nowhere", 1, "no store at"),
        ("ls cnn --best 1 --last 1", 2, "not both"),
        ("show cnn", 1, "cnn:best"),
        ("ensemble", 2, "--strategy"),
        ("ensemble --strategy nope", 1, "There are: auto"),
        ("ensemble --strategy cs -k 0", 1, "k must be"),
        ("ensemble --strategy cs -k x", 2, "not a valid integer"),
        ("ensemble --strategy cs -o x.zip", 1, "which format"),
        ("ensemble --strategy cs --vote hard", 1, "does not apply"),
        ("ensemble --strategy soup", 1, "--data"),
        ("export cnn:1", 2, "-o"),
    ],
)
def test_mistakes_get_a_short_message(ckpt, cnn, args, code, message):
    result = ckpt(*args.split(), code=code)
    assert message in result.stderr
    assert not result.stdout
    assert os.listdir() == ["store"]


def test_control_characters_never_reach_the_terminal(ckpt, store):
    record(store, "a\x1b[2Jb", scalars(1))
    assert "a\\x1b[2Jb" in ckpt("ls").stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_the_shared_options(ckpt, name):
    text = ckpt(name, "--help").stdout
    assert f"  ckpt {name}" in text.partition("Example")[2]
    assert "--store" in text
    assert ("--json" in text) == (name != "record")


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("", "co", ["compare", "compact", "copy"]),
        ("ls", "c", ["cnn"]),
        ("ensemble --strategy", "s", ["snapshot", "soup", "swa"]),
        ("ensemble --strategy cs --run", "", ["cnn"]),
        ("ensemble --strategy ema", "--de", ["--decay"]),
        ("show", "cnn:b", ["cnn:best"]),
    ],
)
def test_completion(ckpt, cnn, line, start, expected):
    found = ShellComplete(main, {}, "ckpt", "_CKPT_COMPLETE").get_completions(line.split(), start)
    assert [item.value for item in found] == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("show cnn : b", "plain,best"),
        ("show cnn :", "plain,best plain,last"),
        ("show cnn:b", "plain,cnn:best"),  # where the user has taken `:` out of COMP_WORDBREAKS
        ("ensemble --strategy = ema --de", "plain,--decay"),
        ("compare --run = c", "plain,cnn"),
        ("record -- python tr", "file,tr"),
        ("compare --data v", "file,v"),
        ("compare --test t", "file,t"),
        ("compare --model m", "file,m"),
        ("predict --input x", "file,x"),
        ("ls --store s", "file,s"),
        ("copy cnn --to s", "file,s"),
    ],
)
def test_completion_of_words_as_bash_cuts_them(ckpt, cnn, monkeypatch, words, expected):
    monkeypatch.setenv("COMP_WORDS", f"ckpt {words}")
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    monkeypatch.setenv("_CKPT_COMPLETE", "bash_complete")
    assert ckpt().stdout.split() == expected.split()


def test_a_missing_strategy_lists_them(ckpt):
    assert "Choose from auto, best, boost, ce, cs" in ckpt("ensemble", code=2).stderr


@pytest.mark.parametrize("args", ["--help", "ls", "ensemble -s cs -o x.safetensors"])
def test_light_commands_import_nothing_heavy(ckpt, cnn, args):
    command = [sys.executable, "-X", "importtime", "-m", "ckptstore", *args.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in imported
    assert not imported & {"keras", "tensorflow", "torch", "sklearn", "scipy", "zarr", "h5py"}
