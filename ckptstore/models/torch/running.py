"""Running a module on NumPy batches, and recomputing its BatchNorm statistics."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ckptstore.batches import Batch
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, some
from ckptstore.functions import signature_of
from ckptstore.models import Inputs
from ckptstore.models.torch import pretrained
from ckptstore.models.torch.capturing import whole_module
from ckptstore.models.torch.live import to_numpy, to_torch
from ckptstore.models.torch.loading import load
from ckptstore.tensors import Tensors


def runner(blueprint: Blueprint, model: Any | None) -> TorchRunner:
    if model is None:
        model = pretrained.rebuild(blueprint)
        if torch.accelerator.is_available():
            model.to(torch.accelerator.current_accelerator())
    model = whole_module(model)
    if pretrained.is_pretrained(model):
        blueprint = replace(blueprint, facts={**pretrained.scoring_facts(model), **blueprint.facts})
    [output, *_] = blueprint.facts.get("outputs") or [{}]
    if output.get("shifted") and not _shifts_labels(model):
        facts = {**blueprint.facts, "outputs": [output | {"shifted": False}]}
        blueprint = replace(blueprint, facts=facts)
    return TorchRunner(model, blueprint)


def _shifts_labels(model: torch.nn.Module) -> bool:
    """Whether a language model's loss passes over the first label. BART's decoder's does not."""
    tokens, labels = torch.tensor([[[0, 0]], [[0, -100]]], device=next(model.parameters()).device)
    with suppress(Exception), _evaluating(model):  # it may need other inputs, and most do shift
        return not model(input_ids=tokens, labels=labels).loss > 0
    return True


class TorchRunner:
    def __init__(self, model: Any, blueprint: Blueprint) -> None:
        self.model, self.blueprint = model, blueprint
        self._sources: dict[str, str] = {}

    def load(self, weights: Tensors) -> None:
        self._sources = load(self.model, weights, self.blueprint)

    def begin(self) -> int | None:
        return None  # a module's state is in its buffers, or in code of its own

    def predict(self, batches: Iterable[Inputs]) -> list[dict[str, np.ndarray]]:
        with _evaluating(self.model):
            return [_copied(_outputs(self._call(x))) for x in batches]

    def masks(self, batches: Iterable[Inputs]) -> Iterable[dict[str, np.ndarray]]:
        return ()  # torch marks padding in the labels

    def recalibrate(self, batches: Iterable[Inputs]) -> dict[str, np.ndarray]:
        """One pass with dropout off, pooling what each layer that learns its statistics sees."""
        pools = {layer: _Pool() for layer in _learning_norms(self.model)}
        if not pools:
            return {}
        with _evaluating(self.model), ExitStack() as stack:
            for layer, pool in pools.items():
                # Untracked, a layer in training normalises by the batch and changes no buffer.
                layer.track_running_stats = False
                stack.callback(setattr, layer, "track_running_stats", True)
                stack.enter_context(layer.register_forward_pre_hook(pool.observe))
            for batch in batches:
                self._call(batch)
        found = {}
        for layer, pool in pools.items():
            if pool.count > 1:
                found[id(layer.running_mean)] = pool.mean
                found[id(layer.running_var)] = pool.squares / (pool.count - 1)  # the unbiased one
        # By identity, since wrappers and hooks make a buffer's key differ from its layer's path.
        return {
            self._sources.get(key, key): to_numpy(found[id(buffer)].to(buffer.dtype))
            for key, buffer in self.model.state_dict(keep_vars=True).items()
            if id(buffer) in found
        }

    def _call(self, x: Inputs) -> Any:
        like = next(
            (
                t
                for t in chain(self.model.parameters(), self.model.buffers())
                if t.is_floating_point()
            ),
            torch.empty(0),
        )

        def tensor(array: np.ndarray) -> torch.Tensor:
            # Its own memory: a model that works in place must not change the user's data.
            value = to_torch(np.array(array))
            return value.to(like.device, like.dtype if value.is_floating_point() else None)

        try:
            if isinstance(x, np.ndarray):
                return self.model(tensor(x))
            if isinstance(x, Mapping):
                named = {name: tensor(array) for name, array in x.items()}
                return self.model(**named) if self._takes(**named) else self.model(named)
            several = [tensor(array) for array in x]
            return self.model(*several) if self._takes(*several) else self.model(several)
        except NotImplementedError as error:
            raise CkptError(
                f"{type(self.model).__name__} cannot be called: {_first_line(error)}. "
                "Give --model a function that returns a module with a forward method."
            ) from error
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError) as error:
            arrays = Batch(x).flat().values()
            found = some(f"{array.dtype}{list(array.shape)}" for array in arrays)
            raise CkptError(
                f"the model does not take inputs of {found}: {_first_line(error)}. "
                "Give them as the training loop did."
            ) from error

    def _takes(self, *args: Any, **kwargs: Any) -> bool:
        try:
            signature_of(self.model.forward).bind(*args, **kwargs)
        except TypeError:
            return False
        return True


@dataclass
class _Pool:
    """Each channel's mean and sum of squared deviations, over batches of any size."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    def observe(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        x = inputs[0].float() if _is_narrow(inputs[0]) else inputs[0]
        x = x.double() if x.is_cpu and x.ndim == 2 else x  # raw features may lie far from zero
        count = x.numel() // x.shape[1]
        layer.training = count > 1  # a last batch of one sample has no statistics of its own
        if x.is_cpu:  # where `var_mean` takes longer than the model does
            moments = torch.batch_norm_update_stats(x, None, None, 0.0)
        else:
            moments = torch.var_mean(x, dim=[0, *range(2, x.ndim)], correction=0)[::-1]
        mean, variance = (moment.cpu().double() for moment in moments)
        gap, share = mean - self.mean, count / (self.count + count)
        self.squares += variance * count + gap**2 * self.count * share
        self.mean += gap * share
        self.count += count


@contextmanager
def _restoring_modes(model: torch.nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    with _restoring_modes(model), torch.no_grad():
        model.eval()
        yield


def _learning_norms(model: torch.nn.Module) -> list[Any]:
    """A frozen layer is one that stays in evaluation mode while the model trains."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
    if model.training:
        norms = [layer for layer in norms if layer.training]
    with _restoring_modes(model):
        model.train()
        return [layer for layer in norms if layer.training]


def _outputs(result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return {"output": result}
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, list | tuple):
        result = {f"output_{position}": value for position, value in enumerate(result)}
    items = result.items() if isinstance(result, Mapping) else ()
    outputs = {str(k): v for k, v in items if isinstance(v, torch.Tensor) and v.ndim}
    if hasattr(result, "to_tuple") and "logits" in outputs:  # the rest is hidden state
        return {"logits": outputs["logits"]}
    if not outputs:
        raise CkptError(
            f"the model returned a {type(result).__name__} with no predictions in it. Give --model "
            "a function that builds one which returns a tensor, or a tuple or dict of them."
        )
    return outputs


def _copied(outputs: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """A model may return its own buffers, and NumPy has no arithmetic in bfloat16."""
    return {n: to_numpy(v.float() if _is_narrow(v) else v).copy() for n, v in outputs.items()}


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200].rstrip(".")
