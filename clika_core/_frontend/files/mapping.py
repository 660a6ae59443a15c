"""Files mapped into memory, so that weights cost nothing until they are read."""

import mmap
import os
from pathlib import Path

from clika_core._errors import ClikaError, Status

# A smaller file is read whole: it then holds no descriptor, and may be overwritten freely.
MIN_MAPPED_BYTES = 1 << 20


class MappedFile(mmap.mmap):
    """A read-only mapping that remembers the state in which it found its file."""

    path: Path
    opened: os.stat_result

    def check_unchanged(self) -> None:
        """Refuse a file that was written to: its pages now hold other weights, or fault when touched."""
        if self.size() != len(self) or self._was_rewritten():
            raise ClikaError(
                Status.FAILED_PRECONDITION,
                f"{self.path} was truncated or rewritten after the model was opened, and its weights are read "
                "from that file: open the model again. To update a file that is in use, rename a new one over it",
            )

    def _was_rewritten(self) -> bool:
        try:
            now = self.path.stat()
        except OSError:
            return False  # The mapping keeps a deleted file's contents.
        return os.path.samestat(now, self.opened) and now.st_mtime_ns != self.opened.st_mtime_ns

    def drop_pages(self, start: int, stop: int) -> None:
        """Take a range out of this process's resident memory. Reading it again brings it back."""
        start -= start % mmap.PAGESIZE
        if start < stop and hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED, start, stop - start)


Contents = bytes | MappedFile


def open_contents(path: Path) -> Contents:
    """The bytes of a file, mapped if they are many."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < MIN_MAPPED_BYTES:
            return file.read()
        mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.path, mapped.opened = path.resolve(), status
    return mapped
