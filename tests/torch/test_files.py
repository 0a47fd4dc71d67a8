import argparse
import os
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptstore import Average, CkptError, formats, models
from ckptstore.formats.base import SavedModel
from ckptstore.models.torch.live import to_torch
from ckptstore.tensors import Arrays
from tests.torch.helpers import Tied, assert_same, mean_of, net

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]
DTYPES += [torch.uint32, torch.uint64, torch.half, torch.bfloat16, torch.float, torch.double]
DTYPES += [torch.cfloat, torch.cdouble, torch.float8_e4m3fn, torch.float8_e5m2]


def read(path):
    with formats.read(path) as saved:
        return {name: to_torch(array) for name, array in saved.weights.items()}, saved


def described(state):
    return {n: (t.dtype, t.shape, t.to(torch.cdouble).tolist()) for n, t in state.items()}


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    tensor = torch.arange(int(np.prod(shape)) + 2).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor[2:].reshape(shape).permute(draw(st.permutations(range(len(shape)))))
    return draw(
        st.sampled_from([tensor, tensor[None].expand(2, *tensor.shape), tensor[None][:, ...]])
    )


@settings(max_examples=40)
@given(st.dictionaries(st.text("aé.'/\n", min_size=1), views(), min_size=1, max_size=4))
def test_files_go_both_ways_between_torch_and_us(tmp_path, state):
    torch.save(state, tmp_path / "theirs.pt")
    assert described(read(tmp_path / "theirs.pt")[0]) == described(state)
    formats.write(tmp_path / "ours.pt", SavedModel(*models.capture(state), {"strategy": "cs"}))
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "ours.pt", weights_only=True, mmap=mmap)
        assert described(loaded) == described(state)
        assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert read(tmp_path / "ours.pt")[1].recipe == {"strategy": "cs"}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_old_and_new_layouts_of_state_dicts_and_whole_modules(tmp_path, zipped, whole):
    model = Tied(2.0, 5)
    torch.save(
        model if whole else model.state_dict(),
        tmp_path / "m.pth",
        _use_new_zipfile_serialization=zipped,
    )
    state, saved = read(tmp_path / "m.pth")
    assert_same(state, model.state_dict())
    assert saved.weights.aliases == {"head.weight": "embed.weight"}


def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(net().state_dict(), tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read(tmp_path / "m.pt")[0], net().state_dict())


def test_a_loops_checkpoint_gives_its_model_and_numbers(tmp_path):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 4)).sum().backward()
    optimizer.step()
    top = {"model_state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    top |= {
        "global_step": 30,
        "loss": torch.tensor(0.5),
        "val_loss": np.float64(0.25),
        "best_acc": 0.9,
    }
    top |= {"rng": torch.get_rng_state(), "args": argparse.Namespace(lr=1), "history": np.ones(3)}
    torch.save(top, tmp_path / "m.pt")
    state, saved = read(tmp_path / "m.pt")
    assert_same(state, model.state_dict())
    assert (saved.epoch, saved.step, saved.metrics) == (3, 30, {"loss": 0.5, "val_loss": 0.25})


def test_numbers_beside_or_among_the_weights_are_not_weights(tmp_path):
    state = net().state_dict()
    nested = {"classifier": state, "epoch": 2, "metrics": {"val_loss": torch.tensor(0.5)}}
    for top in (nested, state | {"epoch": 2, "val_loss": 0.5}):
        torch.save(top, tmp_path / "m.pt")
        found, saved = read(tmp_path / "m.pt")
        assert_same(found, state)
        assert (saved.epoch, saved.metrics) == (2, {"val_loss": 0.5})
        assert "structure" not in saved.blueprint.facts


def test_several_networks_are_named_as_a_module_dict_names_them(tmp_path):
    pair = torch.nn.ModuleDict({"generator": net(1), "critic": net(2)})
    torch.save({name: part.state_dict() for name, part in pair.items()}, tmp_path / "m.pt")
    assert_same(read(tmp_path / "m.pt")[0], pair.state_dict())


def test_nothing_that_a_file_names_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": net().state_dict(), "config": MakesAFolder()}, tmp_path / "m.pt")
    assert_same(read(tmp_path / "m.pt")[0], net().state_dict())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: torch.optim.SGD(net().parameters()).state_dict(), "holds no model's tensors"),
        (lambda: {"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, "'s' .* sparse"),
        (lambda: {"w": torch.ones(1).expand(2**40)}, "claims a tensor"),
    ],
)
def test_files_without_a_readable_model_are_refused(tmp_path, contents, message):
    torch.save(contents(), tmp_path / "m.pt")
    with pytest.raises(CkptError, match=message):
        read(tmp_path / "m.pt")


def test_a_short_storage_is_refused(tmp_path):
    torch.save({"w": torch.ones(100)}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt") as old, zipfile.ZipFile(tmp_path / "n.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 8 if "/data/" in name else None])
    with pytest.raises(CkptError, match=r"n\.pt.*storage of 8 bytes"):
        read(tmp_path / "n.pt")


@given(st.data())
def test_a_damaged_file_gives_an_error_or_the_right_weights(tmp_path, data):
    torch.save(state := Tied(2.0).state_dict(), path := tmp_path / "m.pt")
    raw = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(raw) - 1))
    raw[at] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(raw[:at] if data.draw(st.booleans()) else raw)
    try:
        found = read(path)[0]
    except CkptError as error:
        assert "m.pt" in str(error)
    else:
        assert_same(found, state)


def test_import_joins_wrapped_and_plain_files_counted_from_zero(store, tmp_path):
    states = [net(seed).state_dict() for seed in range(3)]
    for epoch, prefix in enumerate(["", "module.", "_orig_mod.module."]):
        state = {prefix + name: value for name, value in states[epoch].items()}
        torch.save(
            {"state_dict": state, "epoch": epoch, "val_loss": 1.0 + epoch},
            tmp_path / f"c{epoch}.pt",
        )
    store.import_(tmp_path / "c*.pt", run="loop")
    history = store.history("loop")
    assert [(c.epoch, c.metrics["val_loss"]) for c in history] == [(1, 1.0), (2, 2.0), (3, 3.0)]
    assert_same(torch.load(Average(history).save(tmp_path / "m.pt")), mean_of(states))


def test_writing_and_reading_stream(tmp_path):
    weights = Arrays({"w": np.broadcast_to(np.float32(1), 24 << 20)})
    tracemalloc.start()
    try:
        with formats.read(formats.write(tmp_path / "m.pt", SavedModel(weights))) as saved:
            assert saved.weights.digest("w") == weights.digest("w")
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes / 2
    finally:
        tracemalloc.stop()


def test_files_need_no_torch(tmp_path):
    torch.save(Tied(2.0).state_dict(), tmp_path / "a.pt")
    script = """
import sys
from ckptstore import formats
with formats.read("a.pt") as saved:
    formats.write("b.pt", saved)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(torch.load(tmp_path / "b.pt"), Tied(2.0).state_dict())
