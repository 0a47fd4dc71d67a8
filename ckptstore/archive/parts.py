"""Writing one set of tensors after another, so that what did not change is stored once."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xxhash

from ckptstore.archive.packing import Original, write_pack
from ckptstore.archive.packs import Pack, Packed, Shelf
from ckptstore.blocks import Slice, Spec, by_dtype
from ckptstore.tensors import Tensors, as_bytes

LONGEST_CHAIN = 15
_PROBE_FROM = 1 << 18
_PROBE_LENGTH = 1024
_MOVING_ALLOWANCE = 0.01
_PAUSING = 1 / 8


@dataclass(frozen=True)
class Part:
    """Tensors as they were written, and what the next write needs to know of them."""

    packed: Packed
    source: Callable[[], Tensors | None] = lambda: None
    """A weak reference to what was written."""
    probes: Mapping[str, int] = field(default_factory=dict)
    """A hash of the start of each large tensor. One that differs need not be hashed whole."""
    allowance: float = 0
    """How many unchanged bytes may yet be written a second time, to let go of dead packs."""


def write_part(
    shelf: Shelf,
    new_name: Callable[[], str],
    tensors: Tensors,
    before: Part | None,
    *,
    compress: bool = False,
    original: Original | None = None,
) -> Part:
    """Write what changed since `before`. With `compress`, as differences from it."""
    if before is not None and list(before.packed.specs) != list(tensors.specs):
        before = None
    probes = {
        name: xxhash.xxh3_64_intdigest(as_bytes(tensors.read([Slice(name, 0, _PROBE_LENGTH)])))
        for name, spec in tensors.specs.items()
        if spec.nbytes >= _PROBE_FROM and original is None  # stored digests cost nothing
    }
    kept = _unchanged(tensors, probes, before) if before else {}
    if compress:
        kept = _worth_keeping(kept, tensors.specs)
    same = {name for names in kept.values() for name in names}
    changed = {name: spec for name, spec in tensors.specs.items() if name not in same}
    allowance = before.allowance if before else 0.0
    allowance += _MOVING_ALLOWANCE * sum(spec.nbytes for spec in changed.values())

    packs: list[Pack] = []
    moved: dict[str, Spec] = {}
    for pack, names in kept.items():
        specs = {name: tensors.specs[name] for name in names}
        live = sum(spec.nbytes for spec in specs.values())
        # A few constants would keep a whole old pack from being pruned. Give them their own.
        if live * 2 < pack.shards.nbytes and live <= allowance:
            allowance -= live
            moved |= specs
        else:
            packs.append(pack)
    write = partial(write_pack, shelf, compress=compress, original=original)
    for names in by_dtype(moved).values():
        packs.append(write(new_name(), tensors, names))
    for names in by_dtype(changed).values():
        base = _base(before.packed, tensors, names) if before and compress else None
        packs.append(write(new_name(), tensors, names, base=base))
    return Part(Packed(packs, tensors.aliases), weakref.ref(tensors), probes, allowance)


def _unchanged(tensors: Tensors, probes: Mapping[str, int], before: Part) -> dict[Pack, list[str]]:
    """The tensors that are as they were, by the pack that holds them, oldest pack first."""
    old = before.packed
    differing = {name for name, probe in probes.items() if before.probes.get(name, probe) != probe}
    candidates = [
        name
        for name, spec in tensors.specs.items()
        if spec == old.specs[name] and name not in differing
    ]
    kept: dict[Pack, list[str]] = {pack: [] for pack in old.packs}
    for name, digest in tensors.digests(candidates).items():
        pack = old.owner(name)
        if digest == pack.digest(name):
            kept[pack].append(name)
    return {pack: names for pack, names in kept.items() if names}


def _worth_keeping(kept: dict[Pack, list[str]], specs: Mapping[str, Spec]) -> dict[Pack, list[str]]:
    """A few tensors that pause go along with the rest, as differences of zero.

    Those take next to no room, and a chain that splits is read many times over.
    """
    live = {pack: sum(specs[name].nbytes for name in names) for pack, names in kept.items()}
    changed: Counter[np.dtype] = Counter()
    for spec in specs.values():
        changed[spec.dtype] += spec.nbytes
    for pack, nbytes in live.items():
        changed[pack.layout.dtype] -= nbytes
    return {p: names for p, names in kept.items() if live[p] >= _PAUSING * changed[p.layout.dtype]}


def _base(old: Packed, tensors: Tensors, names: list[str]) -> Packed | None:
    """The packs with these tensors' previous values, unless the chain is long enough already."""
    owners = {old.owner(name) for name in names}
    if any(old.specs[name] != tensors.specs[name] for name in names):
        return None
    if any(pack.depth >= LONGEST_CHAIN for pack in owners):
        return None
    return Packed([pack for pack in old.packs if pack in owners])
