"""The bytes of a one-dimensional sharded zarr array, written and read directly.

Going round zarr-python makes reads several times faster. Tests hold the bytes to zarr-python
and tensorstore.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from ckptstore.archive import compression, crcs
from ckptstore.archive.storage import Bytes, Storage
from ckptstore.blocks import COMPRESSED_CHUNK_BYTES, laid_on
from ckptstore.errors import DamageError
from ckptstore.parallel import THREADS, for_each, ordered_map

# A read is rounded out to whole chunks, so they are small beside a block. A compressed chunk
# is larger because each one carries its own tables.
_CHUNK_BYTES = {False: 128 << 10, True: COMPRESSED_CHUNK_BYTES}
_SHARD_BYTES = 32 << 20
_CRC = crcs.SIZE
_CRC32C = {"name": "crc32c"}


@dataclass(frozen=True)
class Shards:
    """An array's geometry, and each chunk's CRC as its metadata records it."""

    storage: Storage
    folder: str
    dtype: np.dtype
    """The type that zarr sees."""
    nbytes: int
    chunk_bytes: int
    per_shard: int
    compressed: bool
    crcs: bytes = b""
    sizes: Sequence[int] = field(default=())
    """Each chunk's encoded length, if they are compressed."""

    @classmethod
    def write(
        cls,
        storage: Storage,
        folder: str,
        dtype: np.dtype,
        nbytes: int,
        stream: Iterable[memoryview],
        encode: Callable[[np.ndarray], bytes] | None,
    ) -> Shards:
        """Write `nbytes` from the stream, compressed if there is an `encode`."""
        compressed = encode is not None
        chunk_bytes = _chunk_size(nbytes, compressed)
        count = max(1, -(-nbytes // chunk_bytes))
        per_shard = min(count, _SHARD_BYTES // _CHUNK_BYTES[compressed])
        shards = cls(storage, folder, dtype, nbytes, chunk_bytes, per_shard, compressed)
        chunks = _rechunk(stream, chunk_bytes)
        batches = enumerate(iter(lambda: list(islice(chunks, per_shard)), []))

        def write_shard(job: tuple[int, list[Bytes]]) -> tuple[bytes, list[int]]:
            number, chunks = job
            if encode:
                chunks = list(ordered_map(encode, (np.frombuffer(c, dtype) for c in chunks)))
            return shards._put(number * per_shard, chunks), list(map(len, chunks))

        written = list(ordered_map(write_shard, batches, workers=2))
        sizes = [size for _, sizes in written for size in sizes] if compressed else []
        return replace(shards, crcs=b"".join(trailers for trailers, _ in written), sizes=sizes)

    @classmethod
    def from_metadata(cls, storage: Storage, folder: str, document: dict[str, Any]) -> Shards:
        dtype = np.dtype(document["data_type"])
        [shard] = document["chunk_grid"]["configuration"]["chunk_shape"]
        [chunk] = document["codecs"][0]["configuration"]["chunk_shape"]
        sizes = document["attributes"].get("chunk_sizes")
        return cls(
            storage,
            folder,
            dtype,
            nbytes=document["shape"][0] * dtype.itemsize,
            chunk_bytes=chunk * dtype.itemsize,
            per_shard=shard // chunk,
            compressed=sizes is not None,
            crcs=bytes.fromhex(document["attributes"]["chunk_crcs"]),
            sizes=sizes or (),
        )

    def attributes(self) -> dict[str, Any]:
        sizes = {"chunk_sizes": self.sizes} if self.compressed else {}
        return {"chunk_crcs": self.crcs.hex(), **sizes}

    def metadata(self) -> dict[str, Any]:
        chunk = self.chunk_bytes // self.dtype.itemsize
        codecs = compression.codecs(self.dtype) if self.compressed else [compression.BYTES]
        sharding = {
            "chunk_shape": [chunk],
            "codecs": [*codecs, _CRC32C],
            "index_codecs": [compression.BYTES, _CRC32C],
            "index_location": "end",
        }
        return {
            "shape": [self.nbytes // self.dtype.itemsize],
            "data_type": self.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [chunk * self.per_shard]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            # Other readers fill a missing shard with this, and NaN is hard to overlook.
            "fill_value": {"f": "NaN", "c": ["NaN", "NaN"], "b": False}.get(self.dtype.kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` with the array's bytes from `start` on, checking every chunk touched."""
        # These arrive in memory of the storage's choosing. Others are read straight into `out`.
        if not self.compressed and (self.storage.remote or self.cold):
            flat = np.frombuffer(out, np.uint8)
            for target, part in laid_on(flat, self.borrow(start, len(out), flat.dtype)):
                target[...] = part
            return
        read = self._read_compressed if self.compressed else self._read_plain
        for chunks, before, count in self._by_shard(start, len(out)):
            read(chunks, before, out[:count])
            out = out[count:]

    def borrow(self, start: int, length: int, dtype: np.dtype) -> list[np.ndarray]:
        """The same bytes, if they are not compressed, left where the storage put them."""
        size, width, parts = self.chunk_bytes, dtype.itemsize, []
        for chunks, before, count in self._by_shard(start, length):
            data = self._read_range(chunks, *self._plain_range(chunks), self.cold)
            trailers = data.cast("I")[size // _CRC :: size // _CRC + 1].tobytes()
            matched = crcs.match(crcs.OF_SEALED * len(chunks), size + _CRC, data)
            self._check(chunks, trailers, matched)
            rows = np.ndarray((len(chunks), size // width), dtype, data, 0, (size + _CRC, width))
            whole, last = divmod(before + count, size)
            first = 1 if before else 0
            if before:
                parts.append(rows[0, before // width : (before + count) // width])
            if whole > first:
                parts.append(rows[first:whole])
            if last and whole >= first:
                parts.append(rows[whole, : last // width])
        return parts

    @cached_property
    def cold(self) -> bool:
        """Whether reads will wait on a disk."""
        return self.storage.is_cold(self._key(0))

    def read_through(self) -> None:
        """Check every chunk."""

        def check(chunks: range) -> None:
            if self.compressed:
                self._read_encoded(chunks)
            else:
                start, stop = chunks.start * self.chunk_bytes, chunks.stop * self.chunk_bytes
                self.read_into(start, _scratch(min(stop, self.nbytes) - start))

        for_each(check, self._batches(32), THREADS)

    def copied(self, storage: Storage, folder: str) -> Shards:
        """Write these compressed chunks elsewhere, checked and as they are."""
        copy = replace(self, storage=storage, folder=folder)
        shards = self._batches(self.per_shard)
        for_each(lambda chunks: copy._put(chunks.start, self._read_encoded(chunks)), shards, 2)
        return copy

    def bad_indexes(self) -> Iterator[tuple[range, str]]:
        """The byte ranges of shards whose index is wrong. Only other zarr readers use indexes."""
        for chunks in self._batches(self.per_shard):
            first = chunks.start
            sizes = [self.sizes[c] if self.compressed else self.chunk_bytes for c in chunks]
            expected = self._index(sizes)
            found = _scratch(len(expected) + 1)
            try:
                got = self._ask(
                    self.storage.read_into, first, sum(sizes) + _CRC * len(sizes), [found]
                )
                if found[:got] != expected:
                    raise DamageError(f"{self._key(first)} has a damaged index")
            except DamageError as error:
                yield range(first * self.chunk_bytes, chunks.stop * self.chunk_bytes), str(error)

    def _put(self, first: int, chunks: Sequence[Bytes]) -> bytes:
        """Write the shard that starts with chunk `first`, and return its chunks' CRCs."""
        trailers = crcs.of_each(chunks)
        buffers = _with_trailers(chunks, memoryview(trailers))
        self.storage.put(self._key(first), [*buffers, self._index(list(map(len, chunks)))])
        return trailers

    def _batches(self, most: int) -> Iterator[range]:
        """Every chunk, in runs that stay within a shard."""
        every = range(len(self.crcs) // _CRC)
        for first in every[:: self.per_shard]:
            shard = every[first : first + self.per_shard]
            yield from (shard[at : at + most] for at in range(0, len(shard), most))

    def _by_shard(self, start: int, length: int) -> Iterator[tuple[range, int, int]]:
        """For each shard: the chunks touched, the bytes to skip in the first, and those to take."""
        shard_bytes, stop = self.chunk_bytes * self.per_shard, start + length
        while start < stop:
            count = min(stop - start, shard_bytes - start % shard_bytes)
            first, before = divmod(start, self.chunk_bytes)
            start += count
            yield range(first, -(-start // self.chunk_bytes)), before, count

    def _plain_range(self, chunks: range) -> tuple[int, int]:
        """The offset and length of uncompressed chunks in their shard."""
        stored = self.chunk_bytes + _CRC
        return chunks.start % self.per_shard * stored, len(chunks) * stored

    def _read_plain(self, chunks: range, before: int, out: memoryview) -> None:
        """Fill `out`, which starts `before` bytes into these chunks of one shard."""
        size = self.chunk_bytes
        head, tail = _scratch(before), _scratch(len(chunks) * size - before - len(out))
        trailers = _scratch(_CRC * len(chunks))
        parts = [out[max(at, 0) : at + size] for at in range(-before, len(out), size)]
        *buffers, last = _with_trailers(parts, trailers)
        offset, length = self._plain_range(chunks)
        got = self._ask(self.storage.read_into, chunks.start, offset, [head, *buffers, tail, last])
        self._require_length(chunks, got, length)
        self._check(chunks, trailers, crcs.match(bytes(trailers), size, head, out, tail))

    def _read_encoded(self, chunks: range) -> list[memoryview]:
        first, skipped = chunks.start, chunks.start % self.per_shard
        offset = self._ends[first] - self._ends[first - skipped] + skipped * _CRC
        edges = [0, *accumulate(self.sizes[chunk] + _CRC for chunk in chunks)]
        data = self._read_range(chunks, offset, edges[-1])
        stored = [data[start : stop - _CRC] for start, stop in pairwise(edges)]
        trailers = b"".join(data[stop - _CRC : stop] for stop in edges[1:])
        self._check(chunks, trailers, crcs.of_each(stored) == trailers)
        return stored

    def _read_compressed(self, chunks: range, before: int, out: memoryview) -> None:
        size = len(chunks) * self.chunk_bytes
        decoded = out if len(out) == size else _scratch(size)
        rows = np.frombuffer(decoded, self.dtype).reshape(len(chunks), -1)
        for encoded, row in zip(self._read_encoded(chunks), rows, strict=True):
            compression.decode_into(encoded, row)
        if decoded is not out:
            out[:] = decoded[before : before + len(out)]

    def _read_range(self, chunks: range, offset: int, size: int, cold: bool = False) -> memoryview:
        data = self._ask(self.storage.read, chunks.start, offset, size, cold)
        self._require_length(chunks, len(data), size)
        return data

    def _require_length(self, chunks: range, got: int, wanted: int) -> None:
        if got < wanted:
            raise DamageError(f"{self._key(chunks.start)} is cut short")

    def _check(self, chunks: range, trailers: Bytes, matched: bool) -> None:
        # The metadata's CRCs chain back to the record; a shard's own would pass if swapped.
        if not matched or trailers != self.crcs[chunks.start * _CRC : chunks.stop * _CRC]:
            raise DamageError(f"{self._key(chunks.start)} fails its checksum")

    def _ask[Result](self, read: Callable[..., Result], chunk: int, *arguments: Any) -> Result:
        """Read from the shard that holds a chunk."""
        try:
            return read(self._key(chunk), *arguments)
        except FileNotFoundError:
            raise DamageError(f"{self._key(chunk)} is missing") from None

    def _index(self, sizes: Sequence[int]) -> bytes:
        index = np.full((self.per_shard, 2), 2**64 - 1, "<u8")
        stored = np.add(sizes, _CRC)
        index[: len(sizes)] = np.stack([np.cumsum(stored) - stored, stored], axis=1)
        return index.tobytes() + crcs.of_each([index.tobytes()])

    def _key(self, chunk: int) -> str:
        return f"{self.folder}/c.{chunk // self.per_shard}"

    @cached_property
    def _ends(self) -> list[int]:
        return [0, *accumulate(self.sizes)]


def _chunk_size(nbytes: int, compressed: bool) -> int:
    """A power of two lines up with blocks, but the last chunk is padded, which must cost little."""
    largest = _CHUNK_BYTES[compressed]
    for size in (largest, largest // 2, largest // 4):
        if nbytes > size and size % 32 == 0 and -nbytes % size <= nbytes // 200:
            return size
    count = max(1, -(-nbytes // largest))
    return max(1, -(-nbytes // (count * 32))) * 32


def _with_trailers(chunks: Sequence[Any], trailers: memoryview) -> list[Any]:
    return [
        buffer
        for number, chunk in enumerate(chunks)
        for buffer in (chunk, trailers[number * _CRC : (number + 1) * _CRC])
    ]


def _scratch(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def _rechunk(stream: Iterable[memoryview], size: int) -> Iterator[Bytes]:
    """Cut a stream into equal chunks, copying only those that straddle two of its parts."""
    carried = b""
    for part in stream:
        if carried:
            wanted = size - len(carried)
            carried, part = carried + part[:wanted], part[wanted:]
            if len(carried) < size:
                continue
            yield carried
        whole = len(part) - len(part) % size
        yield from (part[at : at + size] for at in range(0, whole, size))
        carried = bytes(part[whole:])
    if carried:
        yield carried.ljust(size, b"\0")
