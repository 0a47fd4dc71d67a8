"""Torch tensors as NumPy arrays, and back."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.dlpack import to_dlpack

from ckptstore.blocks import Block, Spec, split
from ckptstore.dtypes import dtype_named
from ckptstore.errors import CkptError
from ckptstore.models.torch_state import QUANTIZED_AS, QuantizedTensor, TorchName
from ckptstore.tensors import Arrays

_STORABLE = re.compile(r"bool|(u?int|b?float)(8|16|32|64)|float8_\w+|complex(64|128)")
_BITS = {1: torch.uint8, 2: torch.int16}


class Live(Arrays):
    """A view of a model's memory. What is not there in NumPy's form is fetched block by block.

    Beside tensors, it takes anything with a `shape` and a `dtype` that gives a tensor of rows
    when it is sliced.
    """

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._arrays, self._fetched, self.aliases = {}, {}, ties(tensors)
        specs = {}
        for name, tensor in tensors.items():
            if name in self.aliases:
                continue
            specs[name] = Spec(tuple(tensor.shape), _numpy_dtype(name, tensor.dtype))
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                self._arrays[name] = to_numpy(tensor)
            else:
                self._fetched[name] = tensor
        self.specs = specs
        # Other threads read on other streams, which would not wait for the optimizer's step.
        for device in {tensor.device for tensor in self._fetched.values()}:
            if device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
                torch.accelerator.synchronize(device)

    def read_into(self, block: Block, out: np.ndarray) -> None:
        if not self._fetched:
            super().read_into(block, out)
            return
        if all(_is_plain_cuda(self._fetched.get(piece.name)) for piece in block):
            self._read_pinned(block, out)
            return
        for piece, target in split(block, out):
            if piece.name in self._arrays:
                super().read_into([piece], target)
            elif len(target):
                target[:] = to_numpy(_elements(self._fetched[piece.name], piece.start, piece.stop))

    def _read_pinned(self, block: Block, out: np.ndarray) -> None:
        """Copies into pinned memory run at the bus's speed, and need only one wait."""
        sources = [_elements(self._fetched[name], start, stop) for name, start, stop in block]
        pinned = torch.empty(out.size, dtype=sources[0].dtype, pin_memory=True)
        targets = pinned.split([stop - start for _, start, stop in block])
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        for device in {source.device for source in sources}:
            torch.cuda.current_stream(device).synchronize()
        out[:] = to_numpy(pinned)


class LiveDialect:
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_quantized

    def neutral(self, value: Any) -> Any:
        if isinstance(value, torch.dtype | torch.qscheme):
            return TorchName(_name(value))
        if not isinstance(value, torch.Tensor):
            return value
        if _name(value.dtype) not in QUANTIZED_AS:
            raise CkptError(f"{value.dtype} tensors cannot be stored. Record before quantizing.")
        parameters: tuple[Any, ...]
        if value.qscheme() == torch.per_tensor_affine:
            parameters = (value.qscheme(), value.q_scale(), value.q_zero_point())
        else:
            scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
            parameters = (value.qscheme(), scales, zeros, value.q_per_channel_axis())
        return QuantizedTensor(value.int_repr(), _name(value.dtype), parameters)

    def array(self, tensor: torch.Tensor) -> np.ndarray:
        return to_numpy(tensor)


def native(value: TorchName | QuantizedTensor) -> Any:
    """The reverse of `LiveDialect.neutral`."""
    if isinstance(value, TorchName):
        return getattr(torch, value.name)
    scheme, *parameters = value.parameters
    if scheme == torch.per_tensor_affine:
        return torch._make_per_tensor_quantized_tensor(value.integers, *parameters)
    return torch._make_per_channel_quantized_tensor(value.integers, *parameters)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """For reading. On the CPU, it shares the tensor's memory until the tensor is resized."""
    tensor = tensor.detach()
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.cpu().resolve_conj().resolve_neg()
    if _name(tensor.dtype).startswith(("bfloat", "float8_")):
        bits = tensor.view(_BITS[tensor.dtype.itemsize])
        return np.from_dlpack(_Lent(bits)).view(dtype_named(_name(tensor.dtype)))
    return np.from_dlpack(_Lent(tensor))


class _Lent:
    """`Tensor.numpy` would forbid resizing for ever, and quantization's observers resize buffers.

    A tensor's own `__dlpack__` takes twice as long as this.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """This shares the array's memory where torch can."""
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    if array.dtype.name.startswith(("bfloat", "float8_")):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(
            getattr(torch, array.dtype.name)
        )
    return torch.from_numpy(array)


def ties(tensors: Mapping[str, Any]) -> dict[str, str]:
    """Each further name of a tensor, mapped to its first."""
    first: dict[object, str] = {}
    owners = {name: first.setdefault(_identity(tensor), name) for name, tensor in tensors.items()}
    return {name: owner for name, owner in owners.items() if owner != name}


def _identity(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor) or is_lazy(tensor) or not tensor.data_ptr():
        return id(tensor)
    memory = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
    return (*memory, tensor.dtype, tensor.is_conj(), tensor.is_neg())


def _is_plain_cuda(tensor: Any) -> bool:
    plain = isinstance(tensor, torch.Tensor) and tensor.is_contiguous()
    return plain and tensor.is_cuda and not (tensor.is_conj() or tensor.is_neg())


def _elements(tensor: Any, start: int, stop: int) -> torch.Tensor:
    if isinstance(tensor, torch.Tensor) and tensor.is_contiguous():
        return tensor.detach().view(-1)[start:stop]
    row = math.prod(tensor.shape[1:])
    rows = tensor[start // row : -(-stop // row)].detach().cpu()
    return rows.reshape(-1)[start % row :][: stop - start]


def _name(value: Any) -> str:
    return str(value).removeprefix("torch.")


def _numpy_dtype(name: str, dtype: torch.dtype) -> np.dtype:
    if not _STORABLE.fullmatch(_name(dtype)):
        raise CkptError(
            f"tensor {name!r} holds {dtype} values, which cannot be stored. Convert it."
        )
    return dtype_named(_name(dtype))
