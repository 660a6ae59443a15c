"""Finds the bytes of tensors that are stored outside the graph, in the places where a model may keep them."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.fields import read_metadata, text
from clika_core._frontend.files.formats import identify
from clika_core._frontend.files.mapping import Contents, open_contents
from clika_core._frontend.files.wire import OWN_BYTES
from clika_core._types import Array

# Gives the file for a relative location.
Locate = Callable[[str], Path]


class ExternalData:
    """The data files of one model, each opened once."""

    def __init__(self, own_bytes: Contents, locate: Locate | None) -> None:
        self._locate = locate
        self._contents: dict[str, Contents] = {OWN_BYTES: own_bytes}

    def read(self, proto: onnx.TensorProto, size: int) -> Array:
        """The bytes that a tensor refers to; `size` of them, unless it states a length."""
        owner, entries = f"tensor {text(proto.name)!r}", read_metadata(proto.external_data) or {}
        location = posixpath.normpath(entries.get("location", "").replace("\\", "/"))  # Written on Windows, perhaps.
        offset, length = _number(entries, "offset", owner), _number(entries, "length", owner) or size
        if location not in self._contents:
            self._contents[location] = self._open(location, owner)
        contents = self._contents[location]
        if offset + length > len(contents):
            cause = f"it is {kind}" if (kind := identify(contents)) else "it is truncated, or belongs to another model"
            raise invalid(
                f"{owner} needs bytes {offset:,} to {offset + length:,} of the external data file {location!r}, "
                f"which has only {len(contents):,}: {cause}"
            )
        return np.frombuffer(contents, np.uint8, length, offset)

    def _open(self, location: str, owner: str) -> Contents:
        if location == "." or "\0" in location:
            raise invalid(f"{owner} has external data, but its location names no file")
        if PureWindowsPath(location).anchor or location.split("/")[0] == "..":
            raise invalid(f"{owner} has external data at {location!r}, which is outside the model's folder")
        if self._locate is None:
            raise invalid(
                f"{owner} has external data in {location!r}, which cannot be found for a model that is given in "
                "memory: open the model by its path"
            )
        return open_contents(self._locate(location))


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


def _number(entries: dict[str, str], key: str, owner: str) -> int:
    if key not in entries:
        return 0
    if not (entries[key].isdecimal() and len(entries[key]) <= 20):
        raise invalid(f"the external data {key} of {owner} must be a number of bytes, not {entries[key]!r}")
    return int(entries[key])
