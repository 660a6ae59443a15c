"""Opens a model from any kind of source."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.decoding import decode_model
from clika_core._frontend.files.external import ExternalData
from clika_core._frontend.files.fields import text
from clika_core._frontend.files.formats import identify, text_format
from clika_core._frontend.files.mapping import Contents, MappedFile, open_contents
from clika_core._frontend.files.sources import COMPILED_MAGIC, Locate, ModelFile, file_error, find_model
from clika_core._frontend.files.validation import check_versions
from clika_core._frontend.files.wire import without_large_weights

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
#: A message, the bytes that its large tensors refer to, and the way to its data files.
_Parsed = tuple[onnx.ModelProto, Contents, Locate | None]


def read_model(
    source: Source | ModelFile, external: Callable[[Contents, Locate | None], ExternalData] = ExternalData
) -> ir.Model:
    """The model at a path or an hf:// address, in serialized bytes, or in a ModelProto, which is not kept."""
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "label", "the model")
    try:
        proto, own_bytes, locate = _read(source)
        model = decode_model(proto, external(own_bytes, locate).read)
        check_versions(model)
        return model
    except ClikaError as error:
        raise ClikaError(error.code, f"cannot open {label}: {error.message}") from error.__cause__
    except OSError as error:
        raise file_error(f"cannot open {error.filename or label}", error) from error
    except (MemoryError, RecursionError) as error:
        raise ClikaError(Status.RESOURCE_EXHAUSTED, f"cannot open {label}: it is too large or too deep") from error


def is_pipe(source: Source | ModelFile) -> bool:
    """Whether it can be read only once."""
    return isinstance(source, str | os.PathLike) and Path(os.fsdecode(source)).is_fifo()


def _read(source: Source | ModelFile) -> _Parsed:
    if isinstance(source, onnx.ModelProto):
        return source, b"", None
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_binary(bytes(source), None)
    if not isinstance(source, str | os.PathLike | ModelFile):
        raise invalid(f"expected a path, an hf:// address, bytes or an onnx.ModelProto, not {type(source).__name__}")
    file = source if isinstance(source, ModelFile) else find_model(source)
    return _read_file(file.path, file.locate)


def _read_file(path: Path, locate: Locate) -> _Parsed:
    if path.is_dir():
        models = sorted(found.name for found in path.glob("*.onnx"))
        raise invalid("it is a folder, not a model file" + (f"; it holds {', '.join(models[:5])}" if models else ""))
    if path.is_char_device() or path.is_block_device():
        raise invalid("it is a device, not a model file")
    contents = open_contents(path)
    # Whatever its extension, a file is binary if it starts with field 1, the IR version.
    if (form := text_format(path)) is None or contents[:1] == b"\x08" or contents[:8] == COMPILED_MAGIC:
        return _read_binary(contents, locate)
    return _parse_text(contents, form), b"", locate


def _read_binary(contents: Contents, locate: Locate | None) -> _Parsed:
    if contents[:8] == COMPILED_MAGIC:
        advice = "if you trust it, open it with clika.load_compiled, or give a command --compiled"
        raise invalid(f"it is a compiled file, which holds machine code: {advice}")
    try:
        proto = onnx.ModelProto.FromString(without_large_weights(contents))
    except DecodeError as error:
        raise _not_a_model(contents, f"truncated, corrupt or not an ONNX model ({error})") from None
    if not proto.ir_version and not proto.opset_import:
        raise _not_a_model(contents, "not an ONNX model: it has no IR version and no opset import")
    if isinstance(contents, MappedFile):
        contents.drop_pages(0, len(contents))
    return proto, contents, locate


def _parse_text(contents: Contents, form: str) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # ONNX calls its own syntax experimental, on every use.
            return onnx.load_model_from_string(contents[:].removeprefix(b"\xef\xbb\xbf"), form)
    except Exception as error:  # Each of the three parsers has errors of its own.
        message = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
        reason = "; ".join(line[:150] for line in text(message).splitlines()[:3])
        raise invalid(f"it is not a model in ONNX's {form} format: {reason}") from None


def _not_a_model(contents: Contents, otherwise: str) -> ClikaError:
    kind = identify(contents)
    return invalid(f"expected an ONNX model, but it is {kind}" if kind else f"it is {otherwise}")
