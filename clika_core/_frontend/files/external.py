"""Finds the bytes of tensors that are stored outside the graph, in the places where a model may keep them."""

import posixpath
from pathlib import PureWindowsPath

import numpy as np
import onnx

from clika_core._errors import invalid
from clika_core._frontend.files.fields import read_metadata, text
from clika_core._frontend.files.formats import identify
from clika_core._frontend.files.mapping import Contents, open_contents
from clika_core._frontend.files.sources import Locate
from clika_core._frontend.files.wire import OWN_BYTES
from clika_core._types import Array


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


def _number(entries: dict[str, str], key: str, owner: str) -> int:
    if key not in entries:
        return 0
    if not (entries[key].isdecimal() and len(entries[key]) <= 20):
        raise invalid(f"the external data {key} of {owner} must be a number of bytes, not {entries[key]!r}")
    return int(entries[key])
