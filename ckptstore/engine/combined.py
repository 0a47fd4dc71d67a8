"""Several checkpoints' weights as one lazy view."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import batched, chain, pairwise, repeat
from typing import NamedTuple

import numpy as np

from ckptstore.blocks import (
    BLOCK_BYTES,
    COMPRESSED_CHUNK_BYTES,
    Block,
    Slice,
    cut,
    grouped,
    laid_on,
    route,
    split,
)
from ckptstore.dtypes import is_inexact
from ckptstore.engine import halves
from ckptstore.engine.arithmetic import Mean, wide_dtype
from ckptstore.engine.rounding import all_finite, round_into
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.parallel import ordered_map
from ckptstore.tensors import Tensors, hash_text

# Of each member. With less, threads queue for the interpreter; with more, they overflow the cache.
_SUMMED_BYTES = 2 << 20
_MERGED_AT_ONCE = 1 << 17
_MERGE_BYTES = BLOCK_BYTES
# From a bucket. Each read holds a block. With fewer threads than that, each goes on to another read
# without waiting for the oldest; otherwise requests fall into waves, and the line idles in between.
_READS_AHEAD, _READING_THREADS = 14, 10
# Members that share a chain are read in turn, as from a disk, so that it is fetched only once.
_CHAINED_THREADS = 4
# What all threads hold of such members, so as to decode each chunk once, and in training order.
_CHAINED_BYTES = {False: 32 << 20, True: 16 << 20}  # by whether a bucket's client takes memory too
_FEW_TO_REORDER = 8

Fetch = Callable[[Tensors, Block, np.ndarray | None], Sequence[np.ndarray]]
"""Gives a block's values as `Tensors.borrow` does, perhaps in the array where they are wanted."""


class Member(NamedTuple):
    label: str
    weights: Tensors
    diverged: bool = False
    """Whether its recorded loss is not finite."""
    order: tuple[str, int, int, int] = ("", 0, 0, 0)


class Combined(Tensors):
    """Inexact tensors that differ are combined. The rest come from the latest member."""

    def __init__(self, members: Sequence[Member], latest: int, varying: set[str]) -> None:
        self.members, self.varying = members, varying
        self._latest = members[latest]
        self.specs, self.aliases = self._latest.weights.specs, self._latest.weights.aliases
        self.remote = any(member.weights.remote for member in members)
        self._reorders = self._may_reorder and _share_a_chain(sorted(members, key=_order))
        self._reads_ahead = self.remote and not (self._reorders or _share_a_chain(members))
        self.footprint = 1 + sum(member.weights.footprint for member in members)

    @property
    def _may_reorder(self) -> bool:
        """Whether to hold members that share a chain, so as to read them in training order."""
        return True

    @property
    def _held_bytes(self) -> int:
        """What one thread may hold of such members."""
        return _CHAINED_BYTES[self.remote] // self._threads

    @abstractmethod
    def _limit(self, dtype: np.dtype) -> int:
        """How many elements are combined at a time."""

    @abstractmethod
    def _combine(self, fetch: Fetch, block: Block, out: np.ndarray) -> None:
        """Fetch from each member in turn, for each part that `_limit` cuts the block into."""

    def read_into(self, block: Block, out: np.ndarray) -> None:
        with self._fetching([block]) as fetch:
            self._fill(fetch, block, out)

    def signatures(self) -> dict[str, str]:
        """Like digests, for telling whether two views agree, but reading no weights."""
        own = hash_text(id(self))
        return signatures(self._latest.weights) | dict.fromkeys(self.varying, own)

    @property
    def cold(self) -> bool:
        return any(member.weights.cold for member in self.members)

    @property
    def _threads(self) -> int:
        return _CHAINED_THREADS if self.remote else super()._threads

    def _read_all(self, blocks: Sequence[Block]) -> Iterator[np.ndarray]:
        if not self._reads_ahead:
            yield from super()._read_all(blocks)
            return
        with self._fetching(blocks) as fetch:
            for block in blocks:
                self._fill(fetch, block, out := self._empty(block))
                yield out

    def _read_all_into(self, jobs: Sequence[tuple[Block, np.ndarray]]) -> None:
        if not self._reads_ahead:
            super()._read_all_into(jobs)
            return
        with self._fetching([block for block, _ in jobs]) as fetch:
            for block, out in jobs:
                self._fill(fetch, block, out)

    @contextmanager
    def _fetching(self, blocks: Sequence[Block]) -> Iterator[Fetch]:
        """What `_fill` needs for these blocks, in this order."""
        if not self._reads_ahead:
            yield _fetch_now
            return
        largest = max(member.weights.footprint for member in self.members)
        reads = chain.from_iterable(map(self._reads, blocks))
        window, threads = (max(1, n // largest) for n in (_READS_AHEAD, _READING_THREADS))
        values = ordered_map(lambda read: read[0].borrow(read[1]), reads, window, threads=threads)
        with closing(values):
            yield lambda *_: next(values)

    def _reads(self, block: Block) -> Iterator[tuple[Tensors, Block]]:
        """What `_fill` will fetch for this block."""
        for varies, share in grouped(block, self.varying.__contains__).items():
            if not varies:
                yield self._latest.weights, share
                continue
            for part, _ in cut(share, self._limit(self.specs[block[0].name].dtype)):
                yield from ((member.weights, part) for member in self.members)

    def _turns(self, numbers: Iterable[int]) -> Iterable[int]:
        """The order in which to read these members."""
        return sorted(numbers, key=lambda n: self.members[n].order) if self._reorders else numbers

    def _fill(self, fetch: Fetch, block: Block, out: np.ndarray) -> None:
        readers = partial(self._pass, fetch), partial(self._combine, fetch)
        route(block, out, lambda name: readers[name in self.varying])

    def _pass(self, fetch: Fetch, block: Block, out: np.ndarray) -> None:
        """A constant may hold infinities or the odd NaN, as masks do. Diverged weights stop
        changing too, and are told apart by being all NaN or by the loss."""
        _fetch_into(out, fetch, self._latest, block)
        if not is_inexact(out.dtype) or all_finite(out):
            return
        for piece, values in split(block, out):
            all_nan = values.size > 0 and np.isnan(values).all()
            if all_nan or (self._latest.diverged and np.isnan(values).any()):
                raise _diverged(self._latest, piece)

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
        self._views = [member.weights for member in members]

    @property
    def _may_reorder(self) -> bool:
        # It takes smaller parts, and so more requests.
        is_shuffled = any(a.order > b.order for a, b in pairwise(self.members))
        return is_shuffled and len(self.members) > _FEW_TO_REORDER and not self.remote

    def _limit(self, dtype: np.dtype) -> int:
        if self._reorders:
            return COMPRESSED_CHUNK_BYTES // max(2, dtype.itemsize)
        if self.remote:  # requests cost most, but a narrow type's sums take no less memory
            return (BLOCK_BYTES if self._reads_ahead else _SUMMED_BYTES) // max(4, dtype.itemsize)
        # More than two need sums beside them in the cache.
        nbytes = _SUMMED_BYTES if len(self.members) <= 2 else _SUMMED_BYTES // 2
        return nbytes // max(2, dtype.itemsize)

    def _combine(self, fetch: Fetch, block: Block, out: np.ndarray) -> None:
        limit = self._limit(out.dtype)
        mean = Mean(out.dtype, min(limit, out.size), self._shares)
        with np.errstate(over="ignore", invalid="ignore"):
            for part, where in cut(block, limit):
                target = out[where]
                if not mean.store(target, self._terms(fetch, part, mean.places(target), target)):
                    raise self._refuse(part, "the coefficients make it overflow")

    def _terms(
        self, fetch: Fetch, part: Block, places: Sequence[np.ndarray | None], target: np.ndarray
    ) -> Iterator[halves.Term]:
        """In the members' order, whichever they are read in."""
        if not self._reorders:
            yield from map(fetch, self._views, repeat(part), places, strict=False)
            return
        for numbers in batched(range(len(places)), self._held_bytes // target.nbytes, strict=False):
            held = {n: fetch(self._views[n], part, places[n]) for n in self._turns(numbers)}
            yield from map(held.pop, numbers)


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

    @property
    def _threads(self) -> int:
        if not self._reorders:
            return super()._threads
        # More threads would hold less than a chunk each, and decode it several times over.
        room = _CHAINED_BYTES[self.remote] // (len(self.members) * COMPRESSED_CHUNK_BYTES)
        return max(1, min(room, super()._threads))

    def _limit(self, dtype: np.dtype) -> int:
        if self._reorders:  # a power of two, so that parts and chunks end together
            nbytes = 1 << (self._held_bytes // len(self.members)).bit_length() - 1
            return max(1024, min(nbytes, _SUMMED_BYTES) // dtype.itemsize)
        # Several threads hold this much each, and a bucket's client takes memory too. When reading
        # ahead, only one thread does.
        held = _MERGE_BYTES * (4 if self._reads_ahead else 1 if self.remote else 2)
        return max(1024, held // (len(self.members) * dtype.itemsize))

    def _combine(self, fetch: Fetch, block: Block, out: np.ndarray) -> None:
        count = len(self.members)
        for part, where in cut(block, self._limit(out.dtype)):
            target = out[where]
            stack = np.empty((count, target.size), out.dtype)
            for number in self._turns(range(count)):
                _fetch_into(stack[number], fetch, self.members[number], part)
            # A median would hide a diverged member, so the inputs are checked too.
            if not all_finite(stack):
                raise self._refuse(part, "a member is not finite")
            width = max(256, _MERGED_AT_ONCE // count)
            for start in range(0, target.size, width):
                self._apply(stack[:, start : start + width], target[start : start + width])
            if not all_finite(target):
                raise self._refuse(part, "the strategy's function returned NaN or infinity")

    def _apply(self, stack: np.ndarray, target: np.ndarray) -> None:
        wide = halves.widened(stack).astype(wide_dtype(stack.dtype))
        try:
            merged = np.asarray(self._function(wide)).astype(wide.dtype, copy=False)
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


def _order(member: Member) -> tuple[str, int, int, int]:
    return member.order


def _share_a_chain(members: Sequence[Member]) -> bool:
    """Whether stepping from each to the next reads less than half of what they would apart."""
    bases = [member.weights.bases for member in members]
    apart = [1 + len(own) for own in bases]
    steps = (max(1, len(before ^ own)) for before, own in pairwise(bases))
    return 2 * (apart[0] + sum(map(min, steps, apart[1:], strict=True))) < sum(apart)


def _fetch_now(weights: Tensors, block: Block, out: np.ndarray | None) -> Sequence[np.ndarray]:
    if out is None:
        return weights.borrow(block)
    weights.read_into(block, out)
    return [out]


def _fetch_into(out: np.ndarray, fetch: Fetch, member: Member, block: Block) -> None:
    for target, values in laid_on(out, fetch(member.weights, block, out)):
        if values is not out:
            target[...] = values


def _diverged(member: Member, piece: Slice) -> CkptError:
    return NotApplicableError(
        f"tensor {piece.name!r} of {member.label} holds NaN or infinity: training diverged. "
        "Use a strategy that ranks, such as cs, with a k that leaves that checkpoint out."
    )
