"""Reads and writes tensors as .npy, .npz and ONNX's .pb files."""

from __future__ import annotations

import contextlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from clika_core._errors import ClikaError, invalid
from clika_core._frontend.files.external import ExternalData
from clika_core._frontend.files.formats import identify
from clika_core._frontend.files.sources import beside, file_error
from clika_core._frontend.files.tensors import read_tensor
from clika_core._frontend.files.weights import to_array
from clika_core._frontend.files.writing import replacing
from clika_core._types import Array

_NUMPY_MAGIC = np.lib.format.MAGIC_PREFIX
_NOT_TENSORS = "expected a .npy, .npz or ONNX TensorProto file"


def read_tensors(path: Path) -> dict[str, Array]:
    """The tensors in a file, whose format is told by its contents. One without a name is under ""."""
    try:
        if path.exists() and not path.is_file():
            raise invalid("it is not a regular file")
        with path.open("rb") as file:
            head = file.read(len(_NUMPY_MAGIC))
            file.seek(0)
            if head == _NUMPY_MAGIC:
                return {"": _read_array(file)}
            return _read_archive(file) if head.startswith(b"PK") else _read_proto(file.read(), path)
    except OSError as error:
        raise file_error(f"cannot read {path}", error) from error
    except ClikaError as error:
        raise ClikaError(error.code, f"cannot read {path}: {error.message}") from error
    except Exception as error:  # numpy's header parser, zipfile and each decompressor have errors of their own.
        raise invalid(f"cannot read {path}: it is truncated or corrupt ({error})") from error


def _read_array(file: IO[bytes]) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers written by Python 2
            return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "Object arrays" in str(error):
            raise invalid("it holds pickled objects, which could run code: save numbers, or .astype(str)") from None
        raise


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if not names or not all(name.endswith(".npy") for name in names):
            raise invalid(f"{_NOT_TENSORS}, but it is a zip archive of other things")
        return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in names}


def _read_proto(contents: bytes, path: Path) -> dict[str, Array]:
    proto = onnx.TensorProto()
    with contextlib.suppress(DecodeError):
        proto = onnx.TensorProto.FromString(contents)
    if not proto.data_type:
        raise invalid(_NOT_TENSORS + (f", but it is {kind}" if (kind := identify(contents)) else ""))
    tensor = read_tensor(proto, ExternalData(b"", beside(path)).read)
    return {tensor.name or "": to_array(tensor)}


def check_output_file(path: Path, names: list[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz", ".pb"):
        raise invalid(f"cannot write {path}: outputs are saved as .npz, .npy or .pb")
    if path.suffix.lower() != ".npz" and len(set(names)) > 1:
        raise invalid(f"cannot write {len(names)} outputs to {path}: use a .npz file, or choose one with --fetch")


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    check_output_file(path, list(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, np.ndarray):
            raise invalid(f"cannot write {path}: output {name!r} is no tensor; use --json, or choose with --fetch")
    name, first = next(iter(tensors.items()))
    with writing(path) as file:
        if path.suffix.lower() == ".pb":
            file.write(onnx.numpy_helper.from_array(first, name).SerializeToString())
        elif path.suffix.lower() == ".npy":
            np.save(file, _portable(first))
        else:
            # Not np.savez, which would take an output named "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _portable(tensor))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` once it is complete."""
    try:
        if path.exists() and not path.is_file():
            raise invalid(f"cannot write {path}: it is not a regular file")
        with replacing(path, like=path) as file:
            yield file
    except OSError as error:
        raise file_error(f"cannot write {path}", error) from error


def _portable(array: Array) -> Array:
    """numpy would pickle strings, and forget the types that ml_dtypes adds, all of which fit in float32."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
