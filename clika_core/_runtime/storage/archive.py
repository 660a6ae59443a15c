"""Reads an archive: named sections of JSON, and the bytes and arrays that they refer to.

docs/compiled-files.md describes the format.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from clika_core._frontend.files.sources import COMPILED_MAGIC
from clika_core._runtime.storage import codec
from clika_core._system import system
from clika_core._types import Array

VERSION = 1
#: The magic, the version, the CRC-32 of the body, and the lengths of the index, of the head and of the whole file.
FIELDS = struct.Struct("<8sIIQQQ")
HEADER_BYTES = FIELDS.size + hashlib.sha256().digest_size
ALIGNMENT = 64
CHUNK_BYTES = 4 << 20


class Damaged(Exception):
    """The file is not an archive as it was written. The message follows the words "it is"."""


class Region(NamedTuple):
    """Memory of this process whose contents lie in an archive, from `offset` bytes into its data."""

    archive: str
    offset: int
    memory: Array


class Archive:
    """An open archive whose head is checked: the index, the sections, the code and the smallest arrays."""

    def __init__(self, file: BinaryIO) -> None:
        header = file.read(HEADER_BYTES)
        if not header.startswith(COMPILED_MAGIC) or len(header) < HEADER_BYTES:
            raise Damaged("cut short" if header and COMPILED_MAGIC.startswith(header[:8]) else "not a compiled file")
        _, version, self._checksum, index_bytes, head_bytes, size = FIELDS.unpack_from(header)
        if version != VERSION:
            raise Damaged(f"damaged, or in version {version} of the format, where this clika reads {VERSION}")
        if (found := os.fstat(file.fileno()).st_size) != size:
            raise Damaged(f"cut short or damaged: it has {found:,} bytes, and its header says {size:,}")
        self._pages = _contents(file, size)
        self._bytes = np.frombuffer(self._pages, np.uint8)
        self._bytes.flags.writeable = False
        digest = hashlib.sha256(header[: FIELDS.size])
        digest.update(self._bytes[HEADER_BYTES:head_bytes].data)
        if digest.digest() != header[FIELDS.size :]:
            raise Damaged("damaged: its SHA-256 digest does not match")
        with decoding():
            self._index = json.loads(self._pages[HEADER_BYTES : HEADER_BYTES + index_bytes])
            self.id: str = self._index["id"]
            self._data = self._bytes[aligned(HEADER_BYTES + index_bytes) :]

    def check_whole(self) -> None:
        """Read every byte, without keeping it in memory."""
        checksum = 0
        for start in range(0, len(self._pages), CHUNK_BYTES):
            checksum = zlib.crc32(self._bytes[max(start, HEADER_BYTES) : start + CHUNK_BYTES].data, checksum)
            if len(self._pages) > CHUNK_BYTES:
                system.drop_pages(self._pages, start, CHUNK_BYTES)
        if checksum != self._checksum:
            raise Damaged("damaged: its checksum does not match")

    def section(self, name: str, others: Mapping[str, Archive] | None = None) -> Any:
        """`others` are the archives that this one may refer to, by id."""

        def array_at(position: int) -> Array:
            owner, offset, dtype, shape, strides = self._index["arrays"][position]
            data = self._data if owner is None else (others or {})[owner]._data
            return np.ndarray(shape, codec.dtype_named(dtype), data.data, offset, strides)

        with decoding():
            return codec.decode(self._bytes_at(self._index["sections"][name]), array_at, self._bytes_at)

    def region(self) -> Region:
        return Region(self.id, 0, self._data)

    def _bytes_at(self, position: int) -> bytes:
        offset, length = self._index["bytes"][position]
        return self._data[offset : offset + length].tobytes()


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """The checksums pass a file that some other program wrote wrongly, so whatever reading it raises is its fault."""
    try:
        yield
    except (Damaged, MemoryError):
        raise
    except Exception as error:
        raise Damaged(f"malformed ({type(error).__name__}: {error})") from error


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def _contents(file: BinaryIO, size: int) -> mmap.mmap:
    """A small file is read, and then holds no descriptor. A large one is mapped, and so shared between processes."""
    if size <= CHUNK_BYTES:
        file.seek(0)
        file.readinto(pages := mmap.mmap(-1, size, access=mmap.ACCESS_COPY))  # type: ignore[attr-defined]
        return pages
    file.seek(0, os.SEEK_END)  # Mapping moves the position on Windows, so nothing may be left in the read buffer.
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # Weights are read a few percent faster from huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
