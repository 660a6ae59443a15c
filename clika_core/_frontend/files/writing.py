"""Saves a model to a file, or takes it apart for pickling."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.decoding import decode_model
from clika_core._frontend.files.encoding import encode_model
from clika_core._frontend.files.formats import text_format
from clika_core._frontend.files.mapping import drop_pages, open_contents
from clika_core._frontend.files.sources import file_error
from clika_core._frontend.files.tensors import raw_bytes
from clika_core._frontend.files.traversal import tensors_of
from clika_core._frontend.files.validation import check_versions
from clika_core._frontend.files.weights import check_weights_unchanged, to_array
from clika_core._frontend.files.wire import without_large_weights
from clika_core._types import Array

# Protobuf holds at most 2 GiB; the rest is left for the graph.
MAX_EMBEDDED_BYTES = (1 << 31) - (1 << 27)
# Smaller tensors stay in the graph, where other tools' shape inference needs them.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 4096


class DataFile(NamedTuple):
    """A file for the tensors of at least `min_bytes`. Its name is relative to the model's folder."""

    name: str
    min_bytes: int = _MIN_EXTERNAL_BYTES


def save_model(model: ir.Model, path: str | os.PathLike[str], data_file: DataFile | None = None) -> None:
    """Write a model in the format that the extension names.

    Whatever fails, the old files stay whole, but for a file that `data_file` names, which is replaced first.
    """
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise invalid(f"a model is saved to a path, not to {path!r}")
    target = Path(os.path.expanduser(os.fsdecode(path)))
    check_versions(model)
    check_weights_unchanged(model)
    try:
        if target.exists() and not target.is_file():
            raise invalid(f"cannot save to {target}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        if data_file is not None:
            _write(_write_data(model, target, data_file), target)
        elif sum(tensor.nbytes for tensor in tensors_of(model) if _is_large(tensor)) > MAX_EMBEDDED_BYTES:
            _save_with_data_file(model, target)
        else:
            _write(encode_model(model, lambda _: None), target)
    except OSError as error:
        raise file_error(f"cannot save to {target}", error) from error
    except (TypeError, ValueError) as error:  # An edit left something that protobuf has no field for.
        raise invalid(f"cannot save to {target}: names and metadata must be strings ({error})") from error


def dump_model(model: ir.Model) -> tuple[bytes, list[Array]]:
    """The model as ONNX without its large weights, which refer by position to the arrays returned with it."""
    check_weights_unchanged(model)
    arrays: list[Array] = []

    def set_aside(tensor: ir.TensorProtocol) -> dict[str, str] | None:
        if not _is_large(tensor):
            return None
        arrays.append(raw_bytes(tensor) if tensor.dtype.bitwidth < 8 else to_array(tensor))
        return {"location": str(len(arrays) - 1)}

    return _serialize(encode_model(model, set_aside), None), arrays


def restore_model(data: bytes, arrays: list[Array]) -> ir.Model:
    """The inverse of `dump_model`."""
    return decode_model(onnx.ModelProto.FromString(data), lambda proto, _: arrays[int(proto.external_data[0].value)])


def _is_large(tensor: ir.TensorProtocol, min_bytes: int = _MIN_EXTERNAL_BYTES) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= max(min_bytes, 1)


def _save_with_data_file(model: ir.Model, target: Path) -> None:
    """Two files cannot be replaced at once. So the data gets a free name, and the model's rename switches to it."""
    superseded = _data_files_of(target)
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    data = next(path for suffix in suffixes if not os.path.lexists(path := target.with_name(target.name + suffix)))
    proto = _write_data(model, target, DataFile(data.name))
    try:
        _write(proto, target)
    except Exception:
        data.unlink()
        raise
    for path in superseded:
        path.unlink(missing_ok=True)


def _write_data(model: ir.Model, target: Path, data_file: DataFile) -> onnx.ModelProto:
    """Returns the rest of the model, which refers to the file."""
    name = Path(data_file.name)
    if name.anchor or ".." in name.parts or name == Path(target.name):
        raise invalid(f"the data file {data_file.name!r} must be another file in or below the folder of {target}")
    with replacing(target.parent / name, like=target) as file:
        return encode_model(model, lambda tensor: _append(tensor, file, data_file))


def _append(tensor: ir.TensorProtocol, file: BinaryIO, data_file: DataFile) -> dict[str, str] | None:
    if not _is_large(tensor, data_file.min_bytes):
        return None
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, content = file.tell(), raw_bytes(tensor)
    file.write(content.data)
    drop_pages(content)
    return {"location": data_file.name, "offset": str(offset), "length": str(content.size)}


def _data_files_of(target: Path) -> list[Path]:
    """The data files that are named after the model now at `target` and that it refers to."""
    try:
        graph = without_large_weights(open_contents(target))
    except (OSError, DecodeError):
        return []
    pattern = re.compile(re.escape(target.name) + r"(\.\d+)?\.data")
    return [
        path for path in target.parent.iterdir() if pattern.fullmatch(path.name) and os.fsencode(path.name) in graph
    ]


def _write(proto: onnx.ModelProto, target: Path) -> None:
    content = _serialize(proto, text_format(target))
    with replacing(target, like=target) as file:
        file.write(content)


def _serialize(proto: onnx.ModelProto, form: str | None) -> bytes:
    try:
        return (
            proto.SerializeToString() if form is None else onnx.serialization.registry.get(form).serialize_proto(proto)
        )
    except EncodeError as error:
        raise ClikaError(Status.RESOURCE_EXHAUSTED, f"the graph is too large for ONNX's format: {error}") from error


@contextlib.contextmanager
def replacing(target: Path, like: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `target` once it is complete, with the permissions of `like` if that exists."""
    draft = target.with_name(f".clika-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb+") as file:
            if like.exists():
                shutil.copymode(like, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
