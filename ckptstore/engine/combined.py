"""Several checkpoints' weights as one lazy view."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ckptstore.dtypes import is_inexact
from ckptstore.engine.arithmetic import Sum, all_finite, round_into, wide_dtype
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.parallel import ordered_map
from ckptstore.tensors import BLOCK_BYTES, Block, Slice, Tensors, hash_text, route, split

_SUMMED_AT_ONCE = 1 << 19
_MERGED_AT_ONCE = 1 << 17
_MERGE_BYTES = 4 * BLOCK_BYTES
# From a bucket: members read at once for a block, and blocks at once. Each read holds a block.
_REMOTE_READS = 5
_REMOTE_BLOCKS = 3


class Member(NamedTuple):
    label: str
    weights: Tensors
    diverged: bool = False
    """Whether its recorded loss is not finite."""


class Combined(Tensors):
    """Inexact tensors that differ are combined. The rest come from the latest member."""

    def __init__(self, members: Sequence[Member], latest: int, varying: set[str]) -> None:
        self.members, self.varying = members, varying
        self._latest = members[latest]
        self.specs, self.aliases = self._latest.weights.specs, self._latest.weights.aliases
        self.remote = any(member.weights.remote for member in members)

    @abstractmethod
    def _combine(self, block: Block, out: np.ndarray) -> None: ...

    def read_into(self, block: Block, out: np.ndarray) -> None:
        if not is_inexact(out.dtype):
            self._latest.weights.read_into(block, out)
        elif len(self.varying) == self._inexact_count:
            self._combine(block, out)
        else:
            route(block, out, lambda name: self._combine if name in self.varying else self._pass)

    def signatures(self) -> dict[str, str]:
        """Like digests, for telling whether two views agree, but reading no weights."""
        own = hash_text(id(self))
        return signatures(self._latest.weights) | dict.fromkeys(self.varying, own)

    @property
    def cold(self) -> bool:
        return any(member.weights.cold for member in self.members)

    @property
    def _threads(self) -> int:
        return _REMOTE_BLOCKS if self.remote and len(self.members) > 1 else super()._threads

    @cached_property
    def _inexact_count(self) -> int:
        return sum(is_inexact(spec.dtype) for spec in self.specs.values())

    def _pass(self, block: Block, out: np.ndarray) -> None:
        """A constant may hold infinities or the odd NaN, as masks do. Diverged weights stop
        changing too, and are told apart by being all NaN or by the loss."""
        self._latest.weights.read_into(block, out)
        if all_finite(out):
            return
        for piece, values in split(block, out):
            all_nan = values.size > 0 and np.isnan(values).all()
            if all_nan or (self._latest.diverged and np.isnan(values).any()):
                raise _diverged(self._latest, piece)

    def _each(self, block: Block, scratch: np.ndarray) -> Iterator[np.ndarray]:
        """Every member's values in turn. Each is good only until the next is asked for."""
        if self.remote:
            # One buffer for each result that can be outstanding, used in rotation.
            spares = min(len(self.members) - 1, _REMOTE_READS)
            ring = [scratch, *(np.empty_like(scratch) for _ in range(spares))]

            def fetch(number: int) -> np.ndarray:
                self.members[number].weights.read_into(block, values := ring[number % len(ring)])
                return values

            yield from ordered_map(fetch, range(len(self.members)), _REMOTE_READS)
            return
        for member in self.members:
            member.weights.read_into(block, scratch)
            yield scratch

    def _refuse(self, block: Block, cause: str) -> CkptError:
        """Find the member and the tensor that made a block's result non-finite."""
        for member in self.members:
            for piece, values in split(block, member.weights.read(block)):
                if not all_finite(values):
                    return _diverged(member, piece)
        return NotApplicableError(f"the result is not finite near {block[0].name!r}: {cause}.")


class Averaged(Combined):
    """The weighted sum, taken in float64 in the members' order, divided once, rounded once."""

    def __init__(
        self, members: Sequence[Member], latest: int, varying: set[str], shares: Sequence[float]
    ) -> None:
        super().__init__(members, latest, varying)
        self._shares = [1.0] * len(shares) if len(set(shares)) == 1 else shares

    def _combine(self, block: Block, out: np.ndarray) -> None:
        # From a disk, a little at a time stays in the cache. From a bucket, requests cost more.
        limit = out.size if self.remote else _SUMMED_AT_ONCE
        divisor = math.fsum(self._shares)
        total = Sum(out.dtype, min(limit, out.size))
        with np.errstate(over="ignore", invalid="ignore"):
            for part, target in _cut(block, out, limit):
                for values, share in zip(self._each(part, target), self._shares, strict=True):
                    total.add(values, share)
                total.divide_into(target, divisor)
                if not all_finite(target):
                    raise self._refuse(part, "the coefficients make it overflow")


class Merged(Combined):
    """Any function from a (k, n) block of float64 to its n results."""

    def __init__(
        self,
        members: Sequence[Member],
        latest: int,
        varying: set[str],
        function: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(members, latest, varying)
        self._function = function

    def _combine(self, block: Block, out: np.ndarray) -> None:
        count = len(self.members)
        for part, target in _cut(block, out, max(1024, _MERGE_BYTES // (count * out.itemsize))):
            stack = np.empty((count, target.size), out.dtype)
            for row, values in zip(stack, self._each(part, target), strict=True):
                row[:] = values
            # A median would hide a diverged member, so the inputs are checked too.
            if not all_finite(stack):
                raise self._refuse(part, "a member is not finite")
            width = max(256, _MERGED_AT_ONCE // count)
            for start in range(0, target.size, width):
                self._apply(stack[:, start : start + width], target[start : start + width])
            if not all_finite(target):
                raise self._refuse(part, "the strategy's function returned NaN or infinity")

    def _apply(self, stack: np.ndarray, target: np.ndarray) -> None:
        try:
            merged = np.asarray(self._function(stack.astype(wide_dtype(stack.dtype))))
        except CkptError:
            raise
        except Exception as error:
            raise CkptError(f"the strategy's merge function failed: {error!r}.") from error
        if merged.shape != target.shape:
            raise CkptError(
                f"a merge function must turn shape {stack.shape} into {target.shape}, and this "
                f"one gave {merged.shape}. Reduce over axis 0."
            )
        round_into(target, merged)


def signatures(weights: Tensors) -> dict[str, str]:
    return weights.signatures() if isinstance(weights, Combined) else weights.digests()


def _cut(block: Block, out: np.ndarray, limit: int) -> Iterator[tuple[Block, np.ndarray]]:
    """Split a block, and the array that it fills, into parts of at most `limit` elements."""
    part: list[Slice] = []
    at, room = 0, limit
    for name, start, stop in block:
        while start < stop:
            end = min(stop, start + room)
            part.append(Slice(name, start, end))
            room, start = room - (end - start), end
            if room == 0:
                yield part, out[at : at + limit]
                part, at, room = [], at + limit, limit
    if part:
        yield part, out[at:]


def _diverged(member: Member, piece: Slice) -> CkptError:
    return NotApplicableError(
        f"tensor {piece.name!r} of {member.label} holds NaN or infinity: training diverged. "
        "Leave that checkpoint out, with a smaller k or a strategy that ranks, such as cs."
    )
