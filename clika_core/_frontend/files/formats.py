"""Tells file formats apart: ONNX's text forms by their extension, and other things by their first bytes."""

import re
from pathlib import Path

import onnx

from clika_core._frontend.files.mapping import Contents

_EXPORT = "export it to ONNX first"
_SIGNATURES = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to fetch the real file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\!--)": "an HTML page: download the raw file, not its web page",
    rb"\s*<\?xml": "an XML document, such as a server's error page or an OpenVINO model",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint: unpack it or {_EXPORT}",
    rb"\x1f\x8b": "a gzip archive: unpack it first",
    rb".{257}ustar": "a tar archive: unpack it first",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch or scikit-learn checkpoint: {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras checkpoint: {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"GGUF": "a GGUF model",
    rb".{4}TFL3": f"a TensorFlow Lite model: {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    rb".{4}\0{4}\{": "a safetensors file, which holds weights and no graph",
    rb'\s*\{\s*"': "JSON text: a model in ONNX's JSON form needs the extension .json",
    rb"\s*<\s*ir_version": "in ONNX's text syntax, which needs the extension .onnxtxt",
    rb"\s*ir_version\s*:": "in protobuf's text format, which needs the extension .textproto",
}


def identify(contents: Contents) -> str | None:
    """What a file that failed to load looks like, to follow the words "it is"."""
    head = contents[:512]
    return next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)


def text_format(path: Path) -> str | None:
    """ONNX's name for the text format that a path's extension stands for, or None for the binary one."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name
