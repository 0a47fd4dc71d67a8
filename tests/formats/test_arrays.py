"""The formats that hold plain arrays, against their stock readers and writers."""

import json
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptstore import formats, tensors
from ckptstore.errors import CkptError
from tests.formats.helpers import ENDINGS, assert_same, assorted, load, save


def stock_bytes(path):
    """Each tensor's shape and bytes, by the format's own library."""
    if path.suffix == ".safetensors":
        entries = safetensors.deserialize(path.read_bytes())
        return {name: (tuple(e["shape"]), bytes(e["data"])) for name, e in entries}
    if path.suffix == ".npz":
        with np.load(path) as file:
            return {name: (array.shape, array.tobytes()) for name, array in file.items()}
    with h5py.File(path) as file:
        names = []
        file.visit_links(names.append)
        found = {n: file[n][...] for n in names if isinstance(file[n], h5py.Dataset)}
    return {name: (array.shape, array.tobytes()) for name, array in found.items()}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_type_comes_back_bit_for_bit(tmp_path, ending):
    arrays = assorted()
    path = save(tmp_path / f"m{ending}", arrays, recipe={"strategy": "cs"})
    assert stock_bytes(path) == {name: (a.shape, a.tobytes()) for name, a in arrays.items()}
    with formats.read(path) as saved:
        assert_same(saved.weights, arrays)
        assert saved.recipe == {"strategy": "cs"}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_tie_loads_under_both_names_and_is_read_back_as_one(tmp_path, ending):
    shared = np.arange(1_100_000, dtype=np.float32)
    arrays = {"embed": shared, "bias": np.ones(3, np.float32), "head": shared, "n": np.int8(3)}
    path = save(tmp_path / f"m{ending}", arrays)
    assert stock_bytes(path) == {name: (a.shape, a.tobytes()) for name, a in arrays.items()}
    assert load(path).aliases == {"head": "embed"}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 9), max_size=3), st.sampled_from(["f4", "i8", "u1"])),
        max_size=12,
    ),
    st.sampled_from(ENDINGS),
)
def test_any_shapes_across_block_boundaries(tmp_path_factory, layout, ending):
    rng = np.random.default_rng(0)
    arrays = {
        f"g{i % 3}/t{i}": rng.integers(100, size=shape).astype(dtype)
        for i, (shape, dtype) in enumerate(layout)
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckptstore.blocks.BLOCK_BYTES", 64)
        patch.setattr(tensors, "BLOCK_BYTES", 64)
        path = save(tmp_path_factory.getbasetemp() / f"any{ending}", arrays)
        assert_same(load(path), arrays)
    assert stock_bytes(path) == {name: (a.shape, a.tobytes()) for name, a in arrays.items()}


def test_thousands_of_tensors_in_hdf5(tmp_path):
    arrays = {f"layers/l{i}/vars/0": np.full(i % 700, i, np.int32) for i in range(2500)}
    assert_same(load(save(tmp_path / "m.weights.h5", arrays)), arrays)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_reads_what_numpy_wrote(tmp_path, savez):
    arrays = {name: a for name, a in assorted().items() if "float8" not in name}
    savez(tmp_path / "m.npz", **arrays, big_endian=np.arange(5, dtype=">f4"))
    assert_same(load(tmp_path / "m.npz"), arrays | {"big_endian": np.arange(5, dtype="f4")})


def test_reads_chunked_compressed_and_big_endian_datasets(tmp_path):
    values = np.arange(1_300_000, dtype=np.float32).reshape(-1, 13)
    with h5py.File(tmp_path / "m.h5", "w", userblock_size=512) as file:
        file.create_dataset("packed", data=values, compression="gzip", compression_opts=1)
        file["big"] = values[:2].astype(">f4")
    assert_same(load(tmp_path / "m.h5"), {"packed": values, "big": values[:2]})


def write_shards(folder, weight_map):
    safetensors.numpy.save_file({"a": np.ones(2)}, folder / "one.safetensors")
    safetensors.numpy.save_file({"b": np.ones(3, ml_dtypes.bfloat16)}, folder / "two.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index


def test_sharded_safetensors(tmp_path):
    index = write_shards(tmp_path, {"a": "one.safetensors", "b": "two.safetensors"})
    assert_same(load(index), {"a": np.ones(2), "b": np.ones(3, ml_dtypes.bfloat16)})


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("three.safetensors", "missing: three.safetensors"),
        ("../two.safetensors", "beside their index"),
        ("one.safetensors", "shards lack: b"),
    ],
)
def test_an_index_that_does_not_fit_its_shards(tmp_path, shard, message):
    with pytest.raises(CkptError, match=message):
        load(write_shards(tmp_path, {"a": "one.safetensors", "b": shard}))


def test_a_noted_tie_is_believed_only_if_the_values_agree(tmp_path):
    path = tmp_path / "m.safetensors"
    notes = {"dropped": "a", "b": "a"}
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.zeros(2)}, path, metadata=notes)
    assert_same(load(path), {"a": np.ones(2), "dropped": np.ones(2), "b": np.zeros(2)})


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_named(tmp_path, ending, kept):
    path = save(tmp_path / f"cut{ending}", {"w": np.ones(9000)})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(CkptError, match=r"cannot read .*cut"):
        load(path)


def test_a_flipped_bit_in_a_zip_is_noticed(tmp_path):
    path = save(tmp_path / "m.npz", {"w": np.ones(9000)})
    data = bytearray(path.read_bytes())
    data[40_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(CkptError, match="CRC"):
        load(path)


def test_claimed_sizes_are_refused_on_opening(tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}})
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive, archive.open("w.npy", "w") as member:
        fields = {"descr": "|u1", "fortran_order": True, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(member, fields)
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        file.create_dataset("w", (2**50,), "u1", compression="gzip")
    for ending in ENDINGS:
        with pytest.raises(CkptError, match="claims"), formats.read(tmp_path / f"m{ending}"):
            pass


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_reads_another_file(tmp_path, way):
    other = str(save(tmp_path / "other.weights.h5", {"w": np.ones(4)}))
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if way == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif way == "storage":
            file.create_dataset("w", (4,), "u1", external=[(other, 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource(other, "w", (4,))
            file.create_virtual_dataset("w", layout)
    with pytest.raises(CkptError, match="never followed"):
        load(tmp_path / "m.h5")


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.array([{}], dtype=object))
    with pytest.raises(CkptError, match="'w' holds object values"):
        load(tmp_path / "m.npz")


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("m.safetensors", {"w": np.ones(1, complex)}, "cannot hold complex128"),
        ("m.safetensors", {"__metadata__": np.ones(1)}, "reserves"),
        ("m.weights.h5", {"a": np.ones(1), "a/b": np.ones(1)}, "both a tensor and a group"),
        ("m.weights.h5", {"/a": np.ones(1)}, "cannot hold the name"),
        ("m.keras", {"w": np.ones(1)}, "only a Keras model"),
        ("m.h5", {"w": np.ones(1)}, r"End the name in \.weights\.h5"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, arrays, message):
    with pytest.raises(CkptError, match=message):
        save(tmp_path / name, arrays)
    assert not list(tmp_path.iterdir())
