"""Writes an archive, in which memory that several arrays share is stored once."""

from __future__ import annotations

import bisect
import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from clika_core._frontend.files.mapping import drop_pages
from clika_core._frontend.files.sources import COMPILED_MAGIC
from clika_core._runtime.storage import codec
from clika_core._runtime.storage.archive import (
    ALIGNMENT,
    CHUNK_BYTES,
    FIELDS,
    HEADER_BYTES,
    VERSION,
    Archive,
    Region,
    aligned,
)
from clika_core._types import Array

#: So many bytes of the smallest arrays belong to the head, which costs a start 2 ms to check. Shapes and indices do.
HEAD_ARRAY_BYTES = 4 << 20


class _Block:
    """Contiguous memory that is stored as one piece: in this archive, or already in the one named `owner`."""

    def __init__(self, memory: Array, owner: str | None = None, offset: int = 0) -> None:
        self.memory, self.owner, self.offset = memory, owner, offset
        self.low, self.high = byte_bounds(memory)
        self.is_read_by_runs = False


class _Blocks:
    """The largest of some blocks: those that lie inside no other."""

    def __init__(self, blocks: Iterable[_Block]) -> None:
        self._blocks: list[_Block] = []
        for block in sorted(blocks, key=lambda block: (block.low, -block.high, block.owner is None)):
            if not self._blocks or block.high > self._blocks[-1].high:
                self._blocks.append(block)

    def around(self, array: Array) -> _Block | None:
        low, high = byte_bounds(array)
        position = bisect.bisect_right(self._blocks, low, key=lambda block: block.low)
        return self._blocks[position - 1] if position and high <= self._blocks[position - 1].high else None


class ArchiveWriter:
    """Arrays that lie in one of the regions `elsewhere` are referred to, and not written again."""

    def __init__(self, elsewhere: Sequence[Region] = ()) -> None:
        self._elsewhere = [_Block(region.memory, region.archive, region.offset) for region in elsewhere]
        self._sections: dict[str, int] = {}
        self._bytes: dict[bytes, int] = {}
        #: Each with whether runs read it.
        self._arrays: list[tuple[Array, bool]] = []
        self._originals: dict[tuple[int, int], Array] = {}

    def note_copy(self, copy: Array, original: Array) -> None:
        """The original is stored in the copy's place, so that the two take the room of one."""
        if copy.size and copy.dtype != object and original.flags.c_contiguous:
            self._originals[byte_bounds(copy)] = original

    def add(self, name: str, value: Any, *, is_read_by_runs: bool = False) -> None:
        """Add a section, or raise Unstorable. Arrays that runs read are aligned, and lie together."""

        def place(array: Array) -> int:
            if array.flags.c_contiguous and (original := self._originals.get(byte_bounds(array))) is not None:
                array = _bytes_of(original).view(array.dtype).reshape(array.shape)
            self._arrays.append((array, is_read_by_runs))
            return len(self._arrays) - 1

        self._sections[name] = self._place_bytes(codec.encode(value, place, self._place_bytes))

    def already_held(self, values: Iterable[Any]) -> Iterator[Any]:
        """Those of the values that can be stored, and that would add no array to the archive."""
        blocks = self._largest_blocks()
        for value in values:
            try:
                arrays = arrays_in(value)
            except codec.Unstorable:
                continue
            if all(blocks.around(array) for array in arrays):
                yield value

    def layout(self, seed: str | None = None) -> Layout:
        """With a `seed` that stands for the arrays' contents, equal archives get equal ids. Otherwise it is random."""
        largest, table = self._largest_blocks(), []
        for array, is_read_by_runs in self._arrays:
            block = largest.around(array)
            is_misaligned = block and (_address(array) - block.low) % ALIGNMENT and array.flags.c_contiguous
            if block is None or (is_read_by_runs and is_misaligned):
                block = _Block(array := np.array(array, order="C", copy=None))
            block.is_read_by_runs |= is_read_by_runs
            table.append((block, array))
        return Layout(seed or secrets.token_hex(16), self._sections, [*self._bytes], table)

    def _largest_blocks(self) -> _Blocks:
        return _Blocks([*self._elsewhere, *(_Block(array) for array, _ in self._arrays if array.flags.c_contiguous)])

    def _place_bytes(self, content: bytes) -> int:
        return self._bytes.setdefault(content, len(self._bytes))


class Layout:
    """An archive with a place for everything, so that its `size` is known before it is written."""

    def __init__(
        self, seed: str, sections: dict[str, int], contents: Sequence[bytes], table: Sequence[tuple[_Block, Array]]
    ) -> None:
        strings = [_Block(np.frombuffer(content, np.uint8)) for content in contents]
        own = dict.fromkeys(block for block, _ in table if block.owner is None)
        # What only the compiler reads comes last, so that no page which a run maps holds any of it.
        self._blocks = sorted(own, key=lambda block: (not block.is_read_by_runs, block.memory.nbytes))
        self._pieces, end = [*strings, *self._blocks], 0
        for block in self._pieces:
            block.offset, end = end, aligned(end + block.memory.nbytes)
        arrays = [
            [block.owner, block.offset + _address(x) - block.low, codec.dtype_name(x.dtype), x.shape, x.strides]
            for block, x in table
        ]
        spans = [[block.offset, block.memory.nbytes] for block in strings]
        index = {"sections": sections, "bytes": spans, "arrays": arrays}
        self.id = hashlib.sha256(b"".join([json.dumps([seed, index]).encode(), *contents])).hexdigest()[:32]
        self._index = json.dumps({"id": self.id, **index}).encode()
        self._data_start = aligned(HEADER_BYTES + len(self._index))
        self.size = self._data_start + end + ALIGNMENT  # A vector load may reach past the last array.
        first_array = self._blocks[0].offset if self._blocks else end
        self._head_bytes = min(self._data_start + first_array + HEAD_ARRAY_BYTES, self.size)

    def regions(self) -> list[Region]:
        return [Region(self.id, block.offset, block.memory) for block in self._blocks]

    def write(self, file: BinaryIO) -> None:
        """Write it to a file that is open for reading too, flush it to the disk, and check what arrived."""
        checksum, head = 0, bytearray()
        for number, chunk in enumerate(self._chunks()):
            body = chunk[0 if number else HEADER_BYTES :]
            checksum = zlib.crc32(body.data, checksum)
            head += body[: max(self._head_bytes - HEADER_BYTES - len(head), 0)].data
            file.write(chunk.data)
            if hasattr(os, "posix_fadvise"):  # The disk starts on this chunk now, and not only at the flush.
                os.posix_fadvise(file.fileno(), number * CHUNK_BYTES, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)
        fields = FIELDS.pack(COMPILED_MAGIC, VERSION, checksum, len(self._index), self._head_bytes, self.size)
        file.seek(0)
        file.write(fields + hashlib.sha256(fields + head).digest())
        file.flush()
        file.seek(0)
        os.fsync(file.fileno())
        Archive(file).check_whole()

    def _chunks(self) -> Iterator[Array]:
        """The file in whole, aligned chunks, which the system then keeps in huge pages. The buffer is reused."""
        pieces = [(HEADER_BYTES, np.frombuffer(self._index, np.uint8))]
        pieces += [(self._data_start + block.offset, _bytes_of(block.memory)) for block in self._pieces]
        pieces.reverse()
        buffer = np.empty(min(CHUNK_BYTES, self.size), np.uint8)
        for start in range(0, self.size, CHUNK_BYTES):
            chunk = buffer[: self.size - start]
            chunk[:] = 0
            while pieces and pieces[-1][0] < start + len(chunk):
                offset, content = pieces.pop()
                part = content[: start + len(chunk) - offset]
                chunk[offset - start : offset - start + len(part)] = part
                drop_pages(part)
                if len(part) < len(content):
                    pieces.append((offset + len(part), content[len(part) :]))
            yield chunk


def arrays_in(value: Any) -> list[Array]:
    """The arrays that a value holds. Raises Unstorable if it could not be stored."""
    arrays: list[Array] = []

    def note(array: Array) -> int:
        codec.dtype_name(array.dtype)
        arrays.append(array)
        return 0

    codec.encode(value, note, len)
    return arrays


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)
