"""Finds a model's files without reading them, and without importing ONNX, since a warm start comes here too."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from clika_core._errors import ClikaError, Status, invalid

COMPILED_MAGIC = b"\x89CLIKA\r\n"
HUB_SCHEME = "hf://"
#: Gives the file for a location that is relative to the model.
Locate = Callable[[str], Path]

_STATUS_OF_ERRNO = {
    errno.ENOENT: Status.NOT_FOUND,
    errno.ENOTDIR: Status.NOT_FOUND,
    errno.ENOMEM: Status.RESOURCE_EXHAUSTED,
    errno.EMFILE: Status.RESOURCE_EXHAUSTED,
    errno.ENOSPC: Status.RESOURCE_EXHAUSTED,
    errno.EDQUOT: Status.RESOURCE_EXHAUSTED,
    errno.EFBIG: Status.RESOURCE_EXHAUSTED,
}


class ModelFile(NamedTuple):
    #: The path or address as the user gave it.
    label: str
    path: Path
    locate: Locate


def find_model(source: str | os.PathLike[str]) -> ModelFile:
    """The file at a path, or the downloaded one for an hf:// address."""
    name = os.fsdecode(source)
    if name.startswith(HUB_SCHEME):
        from clika_core._frontend.files.hub import HubFile

        file = HubFile.parse(name)
        return ModelFile(name, file.fetch(), file.fetch_neighbour)
    if name.startswith(("http://", "https://")):
        raise invalid("the only addresses that are read are hf://ORG/REPO/PATH.onnx: download the file first")
    path = as_path(name)
    path.stat()  # Reports a missing file or a loop of links as the OSError that it is.
    return ModelFile(name, path, beside(path))


def as_path(given: object) -> Path:
    name = os.fsdecode(given) if isinstance(given, str | os.PathLike) else None
    if not name or "\0" in name:
        raise invalid(f"{given!r:.80} is not a path")
    return Path(os.path.expanduser(name))


def file_error(action: str, error: OSError) -> ClikaError:
    """The refusal for something that the operating system would not do."""
    status = _STATUS_OF_ERRNO.get(error.errno or 0, Status.INVALID_ARGUMENT)
    return ClikaError(status, f"{action}: {error.strerror or error}")


def beside(model: Path) -> Locate:
    """Looks in the folder of the path given and in that of the file it resolves to, and follows no link out of them.

    In the Hugging Face cache the model and its data are both links, which may lead into any of the cache's stores.
    """
    folders = list(dict.fromkeys([model.parent.resolve(), model.resolve().parent]))
    allowed = [*folders, *_hub_stores(folders[0])]

    def locate(location: str) -> Path:
        for folder in folders:
            path = Path(os.path.realpath(folder / location))
            if not any(path.is_relative_to(root) for root in allowed):
                raise invalid(f"the external data file {location!r} is a link to {path}, outside the model's folder")
            if path.is_file():
                return path
            if path.exists():
                raise invalid(f"the external data at {path} is not a regular file")
        raise ClikaError(Status.NOT_FOUND, f"the external data file {location!r} is missing from {folders[0]}")

    return locate


def _hub_stores(folder: Path) -> list[Path]:
    """For a folder in CACHE/models--ORG--REPO/snapshots, the repository's store and the one that all share."""
    repositories = [path.parent for path in folder.parents if path.match("models--*/snapshots")]
    return [store / "blobs" for repository in repositories for store in (repository, repository.parent)]
