"""Takes the large weights out of a serialized model without reading them.

Protobuf's parser copies every byte it is given. This scanner steps over the large tensors and leaves in the place of
each an external-data reference to its bytes in the same buffer, so that the parser sees only the graph.
"""

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from clika_core._frontend.files.mapping import Contents, MappedFile

# The external-data location that stands for the model's own bytes. No file can have this name.
OWN_BYTES = "\0"

_LARGE_BYTES = 1 << 14
# An attribute or tensor with more fields is a long list, as in a tree ensemble, and only protobuf reads those fast.
_FEW_FIELDS = 128
_MAX_DEPTH = 100  # Protobuf's own limit.
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

# The fields on the way from a model to its tensors.
_ROUTES = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "tensors", "g", "graphs"),
}
_Tensor = onnx.TensorProto
# Packed floats have the same bytes as raw data. Old exporters store all their weights that way.
_FLOAT_FIELDS = {_Tensor.FLOAT_DATA_FIELD_NUMBER: _Tensor.FLOAT, _Tensor.DOUBLE_DATA_FIELD_NUMBER: _Tensor.DOUBLE}

Field = tuple[int, int, int, int]  # Its number, and where its tag starts, its payload starts and it ends.


def without_large_weights(data: Contents) -> bytes:
    """The same model, whose large tensors refer to `OWN_BYTES`. Raises DecodeError if the framing is broken."""
    return _strip(data, 0, len(data), onnx.ModelProto.DESCRIPTOR, 0)


def _strip(data: Contents, start: int, stop: int, message: Descriptor, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("its subgraphs are nested too deeply for protobuf")
    if message.name == "TensorProto":
        return _strip_tensor(data, start, stop)
    routes = {field.number: field.message_type for field in message.fields if field.name in _ROUTES[message.name]}
    pieces, copied = [], start
    patience = _FEW_FIELDS if message.name == "AttributeProto" else stop
    for number, tag, payload, end in _large_fields(data, start, stop, patience):
        if (inner_message := routes.get(number)) is not None:
            inner = _strip(data, payload, end, inner_message, depth + 1)
            pieces += [data[copied:tag], _to_varint(number << 3 | _DELIMITED), _to_varint(len(inner)), inner]
            copied = end
    return b"".join([*pieces, data[copied:stop]])


def _strip_tensor(data: Contents, start: int, stop: int) -> bytes:
    fields = _large_fields(data, start, stop, _FEW_FIELDS)
    if len(fields) != 1:
        return data[start:stop]
    [(number, tag, payload, end)] = fields
    tensor = _Tensor.FromString(data[start:tag] + data[end:stop])
    is_raw = number == _Tensor.RAW_DATA_FIELD_NUMBER or _FLOAT_FIELDS.get(number) == tensor.data_type
    has_other_data = tensor.HasField("raw_data") or tensor.float_data or tensor.double_data or tensor.external_data
    if not is_raw or has_other_data or tensor.data_location == _Tensor.EXTERNAL:
        return data[start:stop]
    tensor.data_location = _Tensor.EXTERNAL
    for key, value in (("location", OWN_BYTES), ("offset", payload), ("length", end - payload)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _large_fields(data: Contents, position: int, stop: int, patience: int) -> list[Field]:
    """The large ones among a message's first `patience` fields."""
    fields = []
    for _ in range(patience):
        if position == stop:
            break
        tag = position
        key, payload = _read_varint(data, tag, stop)
        kind = key & 7
        if kind == _DELIMITED:
            size, payload = _read_varint(data, payload, stop)
            position = payload + size
        elif kind == _VARINT:
            _, position = _read_varint(data, payload, stop)
        elif kind in _FIXED_SIZES:
            position = payload + _FIXED_SIZES[kind]
        else:
            raise DecodeError(f"byte {tag:,} starts no protobuf field")
        if position > stop:
            raise DecodeError(f"the field at byte {tag:,} runs to byte {position:,}, but the data ends at {stop:,}")
        if position - payload >= _LARGE_BYTES:
            fields.append((key >> 3, tag, payload, position))
            if isinstance(data, MappedFile):
                data.drop_pages(0, position)  # Reading a tag maps up to 2 MB around it.
    return fields


def _read_varint(data: Contents, start: int, stop: int) -> tuple[int, int]:
    value = shift = 0
    position = start
    while position < stop and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError(f"the number at byte {start:,} does not end")


def _to_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
