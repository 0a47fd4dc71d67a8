"""All of a model but its weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ckptstore.tensors import Arrays, Tensors

_HEAD = "blueprint.json"


@dataclass(frozen=True)
class Blueprint:
    """What it takes to rebuild, export and score a model. Data only: never code or pickles."""

    framework: str = "numpy"
    """One of numpy, keras, torch, lightning and transformers."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Architecture and vocabularies, by their paths in the framework's own saved model."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values. These are shared between frameworks, and each is optional:

    version    the framework's
    outputs    for each output in order: {name, loss, from_logits, weight}. `loss` is Keras's
               snake_case name for it, such as sparse_categorical_crossentropy, or None;
               `own_loss` then names the user's
    penalised  true if the recorded loss is more than the outputs' plain losses (regularisers,
               label smoothing, a custom step), so that predictions alone cannot reproduce it
    penalty    from a runner: what weight regularisers add to the loss of the loaded weights
    quantized  the names of tensors that cannot be averaged
    layout     legacy_h5 or tensorflow, for imported tensors that keep those formats' names
    labels     tensor name -> the framework's readable name for it
    """

    @cached_property
    def tensors(self) -> Tensors:
        """The blueprint as byte arrays, which is how the archive keeps it."""
        head = json.dumps({"framework": self.framework, "facts": self.facts}).encode()
        files = {_HEAD: head} | {f"files/{name}": data for name, data in self.files.items()}
        return Arrays({name: np.frombuffer(data, np.uint8) for name, data in files.items()}, {})

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Blueprint:
        files = {name: array.tobytes() for name, array in tensors.load().items()}
        head = json.loads(files.pop(_HEAD))
        return cls(files={n.removeprefix("files/"): data for n, data in files.items()}, **head)


def loss_in(tensors: Tensors, metric: str) -> str:
    """What a metric is made of, if it is a loss and a stored blueprint tells. No file is read."""
    outputs = json.loads(tensors[_HEAD].tobytes())["facts"].get("outputs") or ()
    if metric.removeprefix("val_") != "loss":  # one output's own loss is not weighted
        outputs = [x | {"weight": 1} for x in outputs if metric.endswith(f"{x['name']}_loss")]
    named = [(x.get("loss") or x.get("own_loss") or "", x.get("weight", 1)) for x in outputs]
    return " + ".join(f"{w:g} {name.removeprefix('sparse_')}" for name, w in named if name and w)
