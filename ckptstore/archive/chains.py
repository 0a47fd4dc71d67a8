"""Reading a block of a compacted checkpoint, whose pack is the top of a chain of differences.

Averaging and verifying read one block from each of several neighbours in turn. So a thread
remembers the block that it last decoded, and steps from there, up or down, if that is nearer.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ckptstore.blocks import BLOCK_BYTES, Block, split
from ckptstore.tensors import Tensors


class Link(Protocol):
    """A pack."""

    @property
    def base(self) -> Tensors | None: ...

    @property
    def word(self) -> np.dtype: ...

    def below(self, block: Block) -> Link | None: ...

    def read_stored(self, block: Block, out: np.ndarray) -> None: ...


class _Decoded(NamedTuple):
    pack: Callable[[], Link | None]
    block: Block
    values: np.ndarray


_thread = threading.local()


def read_into(pack: Link, block: Block, out: np.ndarray) -> None:
    chain, block = _chain(pack, block), tuple(block)
    last: _Decoded | None = getattr(_thread, "last", None)
    if not (last and _step_from(last, chain, block, out)):
        if (base := chain[-1].base) is None:
            chain.pop().read_stored(block, out)
        else:  # several packs share the block
            base.read_into(block, out)
        _apply(np.add, chain, block, out)
    # Plain values are as quick to read again, and whole blocks are for streaming one checkpoint.
    if pack.base is not None and out.nbytes < BLOCK_BYTES:
        _thread.last = _Decoded(weakref.ref(pack), block, out.copy())


def _chain(pack: Link | None, block: Block) -> list[Link]:
    """The pack, and each one below it that holds the whole block."""
    chain = []
    while pack is not None:
        chain.append(pack)
        pack = pack.below(block)
    return chain


def _step_from(last: _Decoded, chain: list[Link], block: Block, out: np.ndarray) -> bool:
    """Fill `out` from the remembered values, unless starting afresh would read less."""
    if block != last.block and not set(block).issubset(last.block):
        return False
    other = _chain(last.pack(), block)
    shorter, longer = sorted((chain, other), key=len)
    between = longer[: len(longer) - len(shorter)]
    if not shorter or longer[len(between)] is not shorter[0] or len(between) >= len(chain):
        return False
    if block == last.block:
        out[:] = last.values
    else:  # a tensor that stood still lies in another pack
        known = dict(split(last.block, last.values))
        np.concatenate([known[piece] for piece in block], out=out)
    _apply(np.add if longer is chain else np.subtract, between, block, out)
    return True


def _apply(operation: np.ufunc, links: Sequence[Link], block: Block, out: np.ndarray) -> None:
    """Whole numbers that wrap around give the same in any order."""
    differences = np.empty_like(out)
    for link in links:
        link.read_stored(block, differences)
        words = out.view(link.word)
        operation(words, differences.view(link.word), out=words)
