"""A vote as one functional Keras model of stock layers, put together without importing Keras.

The members stand side by side, and the layers after them do what `Tally.combine` does.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ckptstore import models
from ckptstore.blocks import Block, Slice, split
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.evaluation.predict import Source
from ckptstore.evaluation.rules import Tally
from ckptstore.evaluation.scores import EPSILON
from ckptstore.evaluation.tasks import Head, find_heads
from ckptstore.formats.base import SavedModel
from ckptstore.runtime import Runtime
from ckptstore.tensors import Arrays, Tensors

Config = dict[str, Any]
Node = list[Any]
"""How a config refers to a tensor: [layer name, node index, tensor index]."""

_OPERATIONS = {"Cast": "keras.src.ops.core"}


class Panel(NamedTuple):
    """All of a vote that an export needs."""

    tally: Tally
    models: Sequence[Source]
    heads: Sequence[Head]
    """What labelled data has shown the outputs to be, if it has."""
    runtime: Runtime


@dataclass(frozen=True)
class _Member:
    config: Config
    heads: Sequence[Head]
    weights: Mapping[str, Tensors]
    """By the prefix that their names take."""
    files: Mapping[str, bytes]


def as_one_model(panel: Panel) -> SavedModel:
    """The vote as a model, or `NotApplicableError` saying why it cannot be one."""
    members = (_member(model, number, panel) for number, model in enumerate(panel.models))
    vote = _joined(panel.tally, members)
    first = panel.models[0].blueprint
    files = {name: data for name, data in first.files.items() if name == "metadata.json"}
    files |= {"config.json": json.dumps(vote.config).encode(), **vote.files}
    facts = {name: value for name, value in first.facts.items() if name == "version"}
    return SavedModel(_Prefixed(vote.weights), Blueprint("keras", files, facts))


def _member(model: Source, number: int, panel: Panel) -> _Member:
    blueprint = model.blueprint
    if blueprint.framework != "keras" or "config.json" not in blueprint.files:
        raise NotApplicableError("the run has no Keras architecture")
    if "layout" in blueprint.facts:
        raise NotApplicableError("the run was imported from an older format than Keras 3's")
    blueprint = with_outputs(blueprint, panel)

    def alone(part: Config) -> Config:
        if "shared_object_id" in part:  # members must not share their layers with each other
            part["shared_object_id"] = part["shared_object_id"] * len(panel.models) + number
        if "class_name" in part:
            part.pop("compile_config", None)
        return part

    config = json.loads(blueprint.files["config.json"], object_hook=alone)
    outputs = _leaves(_ends(config)[1])
    names = [output["name"] for output in blueprint.facts.get("outputs") or ()]
    names = names if len(names) == len(outputs) else [str(i) for i in range(len(outputs))]
    heads = find_heads(blueprint, panel.runtime, dict.fromkeys(names), known=panel.heads)
    assets = {name: data for name, data in blueprint.files.items() if name.startswith("assets/")}
    return _Member(config, heads, {"": model.weights}, assets)


def with_outputs(blueprint: Blueprint, panel: Panel) -> Blueprint:
    """With the facts that tell what its outputs are, if the vote does not know otherwise."""
    known = blueprint.facts.get("outputs") or panel.heads or panel.runtime.task
    if known or blueprint.framework != "keras" or "config.json" not in blueprint.files:
        return blueprint
    return replace(blueprint, facts=_loss_facts(blueprint.files["config.json"]))


@lru_cache(maxsize=8)
def _loss_facts(config: bytes) -> Mapping[str, Any]:
    """An imported file names its losses in its config, and only Keras can read those."""
    with suppress(CkptError):
        if json.loads(config).get("compile_config"):
            return models.runner(Blueprint("keras", {"config.json": config})).blueprint.facts
    return {}


def _joined(tally: Tally, each_model: Iterator[_Member]) -> _Member:
    members = [
        next(each_model) if inner is None else _joined(inner, each_model) for inner in tally.nested
    ]
    first, heads = members[0], members[0].heads
    if len({_signature(member) for member in members}) > 1:
        raise NotApplicableError("its members take different inputs or give different outputs")
    inputs, outputs = _ends(first.config)
    graph = _Graph([entry for entry in first.config["config"]["layers"] if _is_input(entry)])
    names = [graph.add_member(member, inputs) for member in members]
    results, taken = [], {entry["name"] for entry in graph.layers}
    for output, head in enumerate(heads):
        tally.check(head)
        each = [
            _probabilities(graph, member.heads[output], [name, 0, output])
            for name, member in zip(names, members, strict=True)
        ]
        total = _combined(graph, tally, output, head, each)
        name = head.name if head.name not in taken and "/" not in head.name else None
        results.append(graph.layer("Identity", total, name))
    in_order = iter(results)
    ends = {"input_layers": inputs, "output_layers": _mapped(outputs, lambda _: next(in_order))}
    config = {
        "module": "keras.src.models.functional",
        "class_name": "Functional",
        "registered_name": "Functional",
        "config": {"name": "vote", "trainable": True, "layers": graph.layers, **ends},
    }
    heads = [replace(head, outputs=head.outputs and "probabilities") for head in heads]
    return _Member(config, heads, graph.weights, graph.files)


class _Graph:
    """Keras names a layer's weights by its class and its place in the graph. Members, and then
    meta-learners, are all equally far from the outputs, so their places are the order of adding."""

    def __init__(self, inputs: Sequence[Config]) -> None:
        self.layers = [
            {**entry, "name": entry["config"]["name"], "inbound_nodes": []} for entry in inputs
        ]
        self.weights: dict[str, Tensors] = {}
        self.files: dict[str, bytes] = {}
        self._counts: Counter[str] = Counter()

    def add_member(self, member: _Member, inputs: Any) -> str:
        name, prefix = self._name("member"), self._prefix(member.config["class_name"])
        entry = {**member.config, "config": {**member.config["config"], "name": name}}
        entry.pop("shared_object_id", None)
        self._add(entry, _mapped(inputs, _tensor))
        self.weights |= {prefix + inner: tensors for inner, tensors in member.weights.items()}
        for path, data in member.files.items():
            self.files[path.replace("assets/", f"assets/{prefix}", 1)] = data
        return name

    def layer(self, kind: str, given: Any, name: str | None = None, **options: Any) -> Node:
        config = {"name": name or self._name(kind.lower()), "dtype": "float32", **options}
        entry = {"module": "keras.layers", "class_name": kind, "config": config}
        return self._add(entry, _mapped(given, _tensor))

    def operation(self, kind: str, *given: Any, **options: Any) -> Node:
        config = {"name": self._name(kind.lower()), **options}
        module = _OPERATIONS.get(kind, "keras.src.ops.numpy")
        entry = {"module": module, "class_name": kind, "config": config, "registered_name": kind}
        return self._add(entry, *_mapped(list(given), _tensor))

    def scaled(self, given: Node, scale: float, offset: float = 0.0) -> Node:
        return self.layer("Rescaling", given, scale=float(scale), offset=float(offset))

    def dense(self, given: Node, kernel: np.ndarray, bias: np.ndarray) -> Node:
        variables = {"vars/0": kernel.astype(np.float32), "vars/1": bias.astype(np.float32)}
        self.weights[self._prefix("Dense")] = Arrays(variables)
        return self.layer("Dense", given, units=len(bias), activation="softmax")

    def _add(self, entry: Config, *arguments: Any) -> Node:
        name = entry["config"]["name"]
        call = {"args": list(arguments), "kwargs": {}}
        self.layers.append(
            {"registered_name": None, **entry, "name": name, "inbound_nodes": [call]}
        )
        return [name, 0, 0]

    def _name(self, kind: str) -> str:
        self._counts[f"vote_{kind}"] += 1
        return f"vote_{kind}_{self._counts[f'vote_{kind}']}"

    def _prefix(self, kind: str) -> str:
        before = self._counts[kind]
        self._counts[kind] += 1
        return f"layers/{kind.lower()}{f'_{before}' if before else ''}/"


def _probabilities(graph: _Graph, head: Head, raw: Node) -> Node:
    """Always three steps, which keeps the members equally far from the outputs."""
    values = graph.operation("Cast", raw, dtype="float32")
    if head.task == "multiclass":
        normal = head.outputs == "probabilities"
        values = graph.operation("Log", values) if normal else graph.layer("Identity", values)
        return graph.layer("Activation", values, activation="softmax")
    squash = {"logits": "sigmoid", "log-probabilities": "exponential"}.get(head.outputs or "")
    return graph.layer("Activation", graph.layer("Identity", values), activation=squash or "linear")


def _combined(graph: _Graph, tally: Tally, output: int, head: Head, each: list[Node]) -> Node:
    if stack := tally.stack(output):
        each = [_features(graph, head, given) for given in each]
        if head.task == "multiclass":
            joined = graph.layer("Concatenate", each)
            return graph.dense(joined, np.concatenate(list(stack.kernels)), stack.bias)
        total = graph.layer("Add", list(map(graph.scaled, each, stack.kernels, strict=True)))
        total = graph.scaled(total, 1, float(stack.bias))
        squash = "linear" if head.task == "regression" else "sigmoid"
        return graph.layer("Activation", total, activation=squash)
    shares = list(tally.shares)
    if tally.rule == "hard":
        each = each + [_ballot(graph, head, given) for given in each]
        shares = [
            share * part / (1 + tally.tie_break)
            for part in (tally.tie_break, 1)
            for share in shares
        ]
    total = graph.layer("Add", list(map(graph.scaled, each, shares, strict=True)))
    if head.task == "regression":
        return total
    # In float32 the shares can add up to more than 1, and scikit-learn refuses such a probability.
    return graph.operation("Clip", total, x_min=0.0, x_max=1.0)


def _features(graph: _Graph, head: Head, given: Node) -> Node:
    if head.task == "regression":
        return given
    p = graph.operation("Clip", given, x_min=EPSILON, x_max=1 - EPSILON)
    if head.task == "multiclass":
        return graph.operation("Log", p)
    return graph.layer("Subtract", [graph.operation("Log", q) for q in (p, graph.scaled(p, -1, 1))])


def _ballot(graph: _Graph, head: Head, given: Node) -> Node:
    def number(truth: Node) -> Node:
        return graph.operation("Cast", truth, dtype="float32")

    if head.task != "multiclass":
        return number(graph.operation("Greater", given, 0.5))
    highest = graph.operation("Max", given, axis=-1, keepdims=True)
    chosen = number(graph.operation("Equal", given, highest))
    # Of equal classes the first, as argmax has it. One-hot would need the number of classes.
    first = number(graph.operation("Equal", graph.operation("Cumsum", chosen, axis=-1), 1.0))
    return graph.layer("Multiply", [chosen, first])


def _ends(config: Config) -> tuple[Any, Any]:
    """A model's inputs and outputs, each a node or a list or dict of them."""
    if config["class_name"] == "Functional":
        return config["config"]["input_layers"], config["config"]["output_layers"]
    if config["class_name"] == "Sequential" and _is_input(first := config["config"]["layers"][0]):
        return [first["config"]["name"], 0, 0], ["output", 0, 0]
    raise NotApplicableError("a subclassed model does not declare its inputs")


def _signature(member: _Member) -> str:
    inputs = {
        e["config"]["name"]: e["config"] for e in member.config["config"]["layers"] if _is_input(e)
    }
    takes = _mapped(
        _ends(member.config)[0], lambda node: [inputs[node[0]][k] for k in ("batch_shape", "dtype")]
    )
    return repr((takes, [head.task for head in member.heads]))


def _is_input(entry: Config) -> bool:
    return entry["class_name"] == "InputLayer"


def _tensor(node: Node) -> Config:
    # Keras takes the shape and type from the layer that the history names.
    config = {"shape": [None], "dtype": "float32", "keras_history": node}
    return {"class_name": "__keras_tensor__", "config": config}


def _mapped(nest: Any, function: Callable[[Node], Any]) -> Any:
    """Replace each node, visiting them in Keras's order."""
    if isinstance(nest, dict):
        return {key: _mapped(nest[key], function) for key in sorted(nest)}
    if not isinstance(nest, list):
        return nest
    return function(nest) if isinstance(nest[0], str) else [_mapped(n, function) for n in nest]


def _leaves(nest: Any) -> list[Node]:
    leaves: list[Node] = []
    _mapped(nest, leaves.append)
    return leaves


class _Prefixed(Tensors):
    """Several views as one, each one's names under its own prefix."""

    def __init__(self, parts: Mapping[str, Tensors]) -> None:
        self._homes = {p + name: (view, name) for p, view in parts.items() for name in view.specs}
        self.specs = {key: view.specs[name] for key, (view, name) in self._homes.items()}
        self.aliases = {p + a: p + n for p, view in parts.items() for a, n in view.aliases.items()}
        self.remote = any(view.remote for view in parts.values())

    def read_into(self, block: Block, out: np.ndarray) -> None:
        for (key, start, stop), target in split(block, out):
            view, name = self._homes[key]
            if stop > start:
                view.read_into([Slice(name, start, stop)], target)
