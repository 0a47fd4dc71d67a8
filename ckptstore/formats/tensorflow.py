"""TensorFlow checkpoints, as `tf.train.Checkpoint` and Keras 2's `save_weights` write them.

Tensors are named by their path through the saved objects. The keys in the file will not do: a
kernel may be keyed under its optimizer. The object graph, less optimizers and metrics, is kept in
the blueprint, so an export restores just as the imported files did.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ckptstore.blocks import Spec
from ckptstore.blueprint import Blueprint
from ckptstore.dtypes import storable
from ckptstore.errors import CkptError, StorageError, require
from ckptstore.formats.base import SavedModel
from ckptstore.formats.reading import FileTensors, whole_tensors

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_TEXT = "text/"  # string tensors, such as a lookup table's keys, are files of the blueprint
_SUFFIXES = ("", "-keys", "-values")  # a lookup table is one attribute saved as two tensors
_NOT_THE_MODEL = {"optimizer", "keras_api", "_metrics", "_compile_metrics", "_loss_tracker"}
_OPTIMIZERS_HAVE = {"_iterations", "iter", "beta1_power"}
_SLOTS = ("Adam", "Adam_1", "Adagrad", "Momentum", "RMSProp", "RMSProp_1")
_POWERS = ("beta1_power", "beta2_power")


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    """By its `.index` file."""
    tf = require("tensorflow", "tensorflow")
    prefix = path.with_suffix("")
    shards = [f for f in path.parent.iterdir() if f.name.startswith(f"{prefix.name}.data-")]
    if not shards or len(shards) != int(shards[0].name.rpartition("-of-")[2]):
        raise CkptError(f"{str(path)!r} lacks some of its .data files. Put them beside it.")
    reader = tf.train.load_checkpoint(str(prefix.absolute()))
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    files = {}
    if _GRAPH in shapes:
        graph = _graph_type().FromString(reader.get_tensor(_GRAPH))
        keys = _keep_the_model(graph, {key for key in shapes if dtypes[key] != tf.variant})
        files[_GRAPH] = graph.SerializeToString(deterministic=True)
    else:  # TensorFlow 1 saved variables by name
        keys = {k: k for k in sorted(shapes) if k.rpartition("/")[2] not in _SLOTS + _POWERS}

    weights, whole = FileTensors(), whole_tensors(path, reader.get_tensor)
    room = sum(shard.stat().st_size for shard in shards)
    for name, key in keys.items():
        is_text = dtypes[key] == tf.string
        dtype = np.dtype(np.uint8 if is_text else dtypes[key].as_numpy_dtype)
        spec = Spec(tuple(shapes[key]), storable(name, dtype))
        if (room := room - spec.nbytes) < 0:
            raise EOFError("it claims more bytes than its .data files hold")
        if is_text:
            files[_TEXT + name] = tf.io.serialize_tensor(reader.get_tensor(key)).numpy()
        else:
            weights.add(name, spec, whole(key))
    yield SavedModel(weights, Blueprint("numpy", files, {"layout": "tensorflow"}))


def write(folder: Path, saved: SavedModel) -> None:
    """A folder that `tf.train.latest_checkpoint` understands. TensorFlow writes from memory."""
    tf = require("tensorflow", "tensorflow")
    tensors: dict[str, Any] = dict(saved.weights.load())
    for name, data in saved.blueprint.files.items():
        is_graph = name == _GRAPH
        tensors[name.removeprefix(_TEXT)] = (
            data if is_graph else tf.io.parse_tensor(data, tf.string)
        )
    try:
        tf.raw_ops.SaveV2(
            prefix=str(folder / "ckpt"),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[tf.convert_to_tensor(tensor) for tensor in tensors.values()],
        )
    except tf.errors.OpError as error:
        raise StorageError(f"TensorFlow could not write the export: {error.message}") from error
    (folder / "checkpoint").write_text('model_checkpoint_path: "ckpt"\n')
    if saved.recipe is not None:
        (folder / "recipe.json").write_text(json.dumps(saved.recipe, default=str, indent=2))


def _graph_type() -> Any:
    from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

    return TrackableObjectGraph


def _keep_the_model(graph: Any, readable: set[str]) -> dict[str, str]:
    """Cut training state out of the graph and rekey the rest. Returns each new key's old one."""
    paths, waiting = {0: ""}, deque([0])
    keys: dict[str, str] = {}
    while waiting:
        number = waiting.popleft()
        node, path = graph.nodes[number], paths[number]
        _retain(node.children, lambda child: not _is_training_state(graph, child))
        for child in node.children:
            if child.node_id not in paths:
                escaped = child.local_name.replace(".", "..").replace("/", ".S")
                paths[child.node_id] = f"{path}{escaped}/"
                waiting.append(child.node_id)
        _retain(node.attributes, lambda a: any(a.checkpoint_key + s in readable for s in _SUFFIXES))
        for attribute in node.attributes:
            old, new = attribute.checkpoint_key, f"{path}.ATTRIBUTES/{attribute.name}"
            keys |= {new + suffix: old + suffix for suffix in _SUFFIXES if old + suffix in readable}
            attribute.checkpoint_key = new
    for number, node in enumerate(graph.nodes):
        if number not in paths:
            node.Clear()
    return keys


def _is_training_state(graph: Any, child: Any) -> bool:
    node = graph.nodes[child.node_id]
    members = {member.local_name for member in node.children}
    is_metric = {"total", "count"} <= members
    is_optimizer = bool(node.slot_variables or members & _OPTIMIZERS_HAVE)
    return child.local_name in _NOT_THE_MODEL or is_metric or is_optimizer


def _retain(entries: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(entries))):
        if not wanted(entries[index]):
            del entries[index]
