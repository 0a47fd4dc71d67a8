import os
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

import ckptstore
from ckptstore.installing import own_command

CKPT = [sys.executable, "-c", "from ckptstore.cli import main; main()"]
ALIAS = "\nimport sys\nsys.modules['ckptstore.keras'] = sys.modules[__name__]\n"
SLOW_WRITES = """
import time
from ckptstore.archive.writer import Writer
publish = Writer.publish
Writer.publish = lambda *args: (time.sleep(0.2), publish(*args))[1]
"""


@pytest.fixture
def script(tmp_path):
    fake = Path(__file__).with_name("fake_keras.py").read_text()
    (tmp_path / "keras.py").write_text(fake + ALIAS)

    def write(*parts, name="train.py"):
        (tmp_path / name).write_text("\n".join(map(textwrap.dedent, parts)))
        return [sys.executable, name]

    return write


def start(folder, *words, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*CKPT, "record", "--store", "store", *words]
    return subprocess.Popen(command, cwd=folder, text=True, **pipes, **options)


def epochs(folder, run="train"):
    return [checkpoint.epoch for checkpoint in ckptstore.open(folder / "store").history(run)]


def test_the_script_behaves_as_before(tmp_path, script):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWN = True")
    command = script("""
        import os, sys, sitecustomize
        early = "numpy" in sys.modules
        import keras
        print(sys.argv, input(), sitecustomize.OWN, early, sys.path, type(keras.__loader__))
        os.chdir("site")
        keras.Model().fit()
        sys.exit(7)
    """)
    command += ["--run", "x", "--", "a b"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    plain = subprocess.run(
        command, cwd=tmp_path, env=env, input="hi", text=True, capture_output=True
    )
    process = start(tmp_path, "--", *command, env=env)
    out, err = process.communicate("hi")
    assert (process.returncode, out) == (7, plain.stdout)
    assert "hi True False" in out
    assert "run 'train' has 2 checkpoints; the best is epoch 2, val_loss 0.5000" in err
    assert epochs(tmp_path) == [1, 2]


def test_runs_across_processes_are_siblings_with_distinct_names(ckpt, store, script):
    train = " ".join(script("import keras\nkeras.Model().fit()\nkeras.Model().fit(3)"))
    ckpt("record", "--keep", "last=2", "--", "sh", "-c", f"{train} & {train}; wait")
    runs = store.runs()
    assert sorted(run.name for run in runs) == ["train", "train-2", "train-3", "train-4"]
    assert len({run.family for run in runs}) == 1
    assert {len(store.history(run.name)) for run in runs} == {2}


def test_forked_workers_record_runs_of_their_own(ckpt, store, script):
    command = script("""
        import keras, multiprocessing
        model = keras.Model()
        model.fit()
        worker = multiprocessing.get_context("fork").Process(target=model.fit)
        worker.start()
        worker.join()
    """)
    ckpt("record", "--run", "cnn", "--", *command)
    assert [(run.name, len(store.history(run.name))) for run in store.runs()] == [
        ("cnn", 2),
        ("cnn-2", 2),
    ]


WAIT = """
    import keras, time
    def wait(epoch):
        if epoch == 2:
            print("ready", flush=True)
            for _ in range(60):  # Python holds back a signal that comes just as a sleep begins
                time.sleep(1)
    keras.Model().fit(3, wait)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_flushes_what_was_added(tmp_path, script, send, number):
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = start(tmp_path, *script(SLOW_WRITES, WAIT), start_new_session=True, preexec_fn=reset)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    _, err = process.communicate()
    assert process.returncode == -number
    assert epochs(tmp_path) == [1, 2]
    assert "missing" not in err


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_scripts_own_handler_gets_each_signal_once(tmp_path, script, send):
    command = script("""
        import keras, signal, time
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
        def wait(epoch):
            print("ready", flush=True)
            while not seen:
                time.sleep(0.01)
            time.sleep(0.6)
        keras.Model().fit(1, wait)
        print(len(seen))
    """)
    process = start(tmp_path, *command, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, signal.SIGTERM)
    assert (process.communicate()[0], process.returncode) == ("1\n", 0)


def test_an_exception_flushes_what_was_added(ckpt, store, script):
    command = script(
        SLOW_WRITES, "import keras\nkeras.Model().fit(3, lambda e: 1 / (e - 2), finish=False)"
    )
    assert "missing" not in ckpt("record", "--", *command, code=1).stderr
    assert [checkpoint.epoch for checkpoint in store.history("train")] == [1, 2]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("setattr(Writer, 'draft', None)", "is incomplete"),
        ("os._exit(0)", "was cut off"),
    ],
)
def test_a_lost_checkpoint_is_never_exit_0(ckpt, script, fault, message):
    command = script(SLOW_WRITES, f"import keras, os\nkeras.Model().fit(2, lambda e: {fault})")
    assert message in ckpt("record", "--", *command, code=1).stderr


def test_nothing_recorded_shows_the_lines_to_add(ckpt, script):
    assert "run.add(model" in ckpt("record", "--", *script("pass")).stderr


def test_recording_by_hand_counts_as_recording(ckpt, script):
    command = script("""
        import ckptstore
        with ckptstore.open().record("own") as run:
            run.add({"w": [1.0]})
    """)
    err = ckpt("record", "--", *command).stderr
    assert "run 'own' has 1 checkpoint." in err and "nothing" not in err


@pytest.mark.parametrize(("metric", "strategy"), [("val_loss", "cs"), ("loss", "swa")])
def test_the_suggested_next_command_works(ckpt, script, metric, strategy):
    command = script(f"""
        import ckptstore
        with ckptstore.open().record("own") as run:
            run.add({{"w": [1.0]}}, metrics={{{metric!r}: 1.0}})
    """)
    suggested = ckpt("record", "--", *command).stderr.split("`")[-2].split()
    assert suggested == ["ckpt", "ensemble", "--strategy", strategy]
    assert "Wrote" in ckpt(*suggested[1:]).stdout


def test_a_legacy_script_is_pointed_to_import(ckpt, script, capfd):
    script("class Model:\n    def fit(self): return 'trained'", name="tf_keras.py")
    ckpt("record", "--", *script("import tf_keras\nprint(tf_keras.Model().fit())"))
    out, err = capfd.readouterr()
    assert out == "trained\n" and "ckpt import" in err


def test_an_interpreter_without_ckptstore_is_named(ckpt, script, tmp_path, capfd):
    venv.create(tmp_path / "bare", symlinks=True)
    python = str(tmp_path / "bare/bin/python")
    result = ckpt("record", "--", python, script("import keras\nprint('trained')")[1], code=1)
    assert f"{python} cannot import ckptstore" in result.stderr
    assert f"Run `{own_command(python)}`." in result.stderr
    assert capfd.readouterr().out == "trained\n"


def test_an_older_python_is_not_told_to_install_what_it_cannot(ckpt, script, tmp_path, capfd):
    venv.create(tmp_path / "bare", symlinks=True)
    source = "import sys\nsys.version_info = (3, 13, 0)\nimport keras\nprint('trained')"
    result = ckpt("record", "--", tmp_path / "bare/bin/python", script(source)[1], code=1)
    assert "is Python 3.13, and ckptstore needs 3.14" in result.stderr
    assert "pip" not in result.stderr and capfd.readouterr().out == "trained\n"


@pytest.mark.parametrize(
    "options",
    [("--keep", "bets=3"), ("--store", "train.py/store"), ("--store", "."), ("--run", "")],
)
def test_bad_options_are_refused_before_training(ckpt, script, tmp_path, options):
    result = ckpt("record", *options, "--", *script("open('trained', 'w')"), code=1)
    assert "Error: " in result.stderr
    assert not (tmp_path / "trained").exists()


def test_a_command_that_cannot_run_is_explained(ckpt, script):
    assert shutil.which("train.py") is None
    assert "-- python train.py" in ckpt("record", "--", "train.py", code=1).stderr


def test_branches_in_other_processes_are_siblings(ckpt, store, script):
    warm = script("import keras\nkeras.Model().fit()", name="warm.py")
    branch = script("import keras, numpy\nkeras.Model(w=numpy.full(1000, 2.0)).fit(4, done=2)")
    ckpt("record", "--", "sh", "-c", "; ".join(map(" ".join, (warm, branch, branch))))
    assert [[c.epoch for c in run.history] for run in store.runs()] == [[1, 2, 3, 4], [3, 4]]


@pytest.mark.parametrize(("code", "state"), [(0, "finished"), (3, "interrupted")])
def test_a_run_left_open_between_fits_ends_as_its_command_did(ckpt, store, script, code, state):
    command = script(f"""
        import os, keras
        model = keras.Model()
        for done in range(12):
            model.fit(done + 1, done=done)
        os._exit({code})
    """)
    ckpt("record", "--", *command, code=code)
    assert [(run.state, len(run.history)) for run in store.runs()] == [(state, 12)]


def test_another_jobs_run_is_not_taken_for_the_commands(tmp_path, store, script):
    with store.record("other") as run:
        process = start(tmp_path, "--", *script("print(flush=True); input()"))
        process.stdout.readline()
        run.add({"w": [1.0]})
    assert "nothing was recorded" in process.communicate("\n")[1]


def test_a_resume_by_hand_counts_as_recorded(tmp_path, script):
    command = script("""
        import ckptstore
        with ckptstore.open().record("own", resume=True) as run:
            run.add({"w": [1.0]})
    """)
    said = [start(tmp_path, "--", *command).communicate()[1] for _ in range(2)]
    assert "run 'own' has 2 checkpoints" in said[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--run", "x" * 300, "--", "true"], "1 to 256"), (["--", "python train.py"], "quotes")],
)
def test_a_slip_on_the_command_line_is_named_before_training(ckpt, words, cause):
    assert cause in ckpt("record", *words, code=1).output
