"""Spoils a model and its inputs, at the level of bytes and of structure."""

import contextlib
import functools

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

NEAR = (0, 1, -1, 2, -2, 3, 4, 5, 7, 16, 17, -9)
FAR = (255, 1000, 65536, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**61, 2**62, -(2**62), 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 3e38, np.inf, -np.inf, np.nan)
WORDS = (b"", b"\xff", b"SAME_UPPER", b"VALID", b"reflect", b"wrap", b"cubic", b"bidirectional", b"max", b"ii->i")
MUTATIONS = []


def mutation(weight):
    def register(function):
        MUTATIONS.extend([function] * weight)
        return function

    return register


def mutated(seed, rng):
    """The bytes of a model, and inputs for it."""
    if rng.random() < 0.5:
        return _spoiled_bytes(seed.model, rng), seed.feeds
    model, feeds = onnx.ModelProto.FromString(seed.model), dict(seed.feeds)
    left = rng.choice([1, 1, 2, 3])
    while left:
        before = model.SerializeToString(), [*map(id, feeds.values())]
        with contextlib.suppress(IndexError), np.errstate(all="ignore"):  # The model has nothing of that kind.
            rng.choice(MUTATIONS)(model, feeds, rng)
        left -= before != (model.SerializeToString(), [*map(id, feeds.values())])
    return model.SerializeToString(), feeds


def _spoiled_bytes(original, rng):
    data = bytearray(original)
    while data == original:
        # The nodes come first and the declarations last, with the weights between them.
        reach = min(len(data), 400)
        at = rng.choice([rng.randrange(reach), len(data) - 1 - rng.randrange(reach)])
        end = at + rng.randint(1, 8)
        if rng.random() < 0.8:
            data[at] = rng.choice([0, 1, 127, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
        else:
            data[at:] = rng.choice([b"", data[end:], data[at:end] + data[at:], rng.randbytes(end - at) + data[end:]])
    return bytes(data)


def _graphs(graph):
    yield graph
    for body in (a.g for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(body)


def _nodes(model):
    return [node for graph in _graphs(model.graph) for node in graph.node]


def _constants(model):
    given = [a.t for node in _nodes(model) for a in node.attribute if a.HasField("t")]
    return given + [tensor for graph in _graphs(model.graph) for tensor in graph.initializer]


def _integer(rng):
    return rng.choice(rng.choice([NEAR, FAR]))


def _spoil_list(items, draw, rng):
    choice = rng.random()
    if choice < 0.1 or not items:
        items.append(draw())
    elif choice < 0.2:
        items.pop()
    elif choice < 0.4:
        items[:] = [draw()] * len(items)
    else:
        items[rng.randrange(len(items))] = draw()


def _spoiled_array(array, rng):
    choice = rng.random()
    if choice < 0.15 or array.dtype == object:
        return np.zeros(array.shape, rng.choice(["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8"]))
    if choice < (0.35 if array.dtype.kind == "i" else 0.75) or not array.size:
        shape = list(array.shape)
        _spoil_list(shape, lambda: rng.choice([0, 0, 1, 1, 2, 3, 17]), rng)
        if 0 in shape and rng.random() < 0.5:
            shape[rng.randrange(len(shape))] *= rng.choice([2**20, 2**31, 2**45])
        is_absurd = np.prod([max(size, 1) for size in shape], dtype=float) > 2 ** (56 if 0 in shape else 16)
        return array if is_absurd else np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)
    spoiled = array.copy()
    element = np.array(_integer(rng) if array.dtype.kind in "iub" else rng.choice(FLOATS)).astype(array.dtype)
    spoiled.reshape(-1)[rng.randrange(array.size) if rng.random() < 0.7 else ...] = element
    return spoiled


@functools.cache
def _schemas():
    return {schema.name: schema for schema in onnx.defs.get_all_schemas()}


@mutation(8)
def attribute(model, feeds, rng):
    chosen = rng.choice([a for node in _nodes(model) for a in node.attribute])
    if chosen.type == AttributeProto.INT:
        chosen.i = _integer(rng)
    elif chosen.type == AttributeProto.FLOAT:
        chosen.f = rng.choice(FLOATS)
    elif chosen.type == AttributeProto.STRING:
        chosen.s = rng.choice(WORDS)
    elif chosen.type == AttributeProto.INTS:
        _spoil_list(chosen.ints, lambda: _integer(rng), rng)
    elif chosen.type == AttributeProto.FLOATS:
        _spoil_list(chosen.floats, lambda: rng.choice(FLOATS), rng)
    elif chosen.type == AttributeProto.STRINGS:
        _spoil_list(chosen.strings, lambda: rng.choice(WORDS), rng)


@mutation(4)
def new_attribute(model, feeds, rng):
    node = rng.choice(_nodes(model))
    declared = _schemas()[node.op_type].attributes if node.op_type in _schemas() else {}
    name = rng.choice(sorted({*declared, *(a.name for a in node.attribute)}))
    values = {
        AttributeProto.INT: _integer(rng),
        AttributeProto.INTS: [rng.choice([1, _integer(rng)]) for _ in range(rng.choice([1, 2, 2, 4]))],
        AttributeProto.FLOAT: float(rng.choice(FLOATS)),
        AttributeProto.STRING: rng.choice(WORDS),
    }
    kind = int(declared[name].type) if name in declared and rng.random() < 0.8 else None
    kept = [a for a in node.attribute if a.name != name]
    added = [helper.make_attribute(name, values.get(kind, rng.choice([*values.values()])))] * (rng.random() < 0.85)
    del node.attribute[:]
    node.attribute.extend(kept + added)


@mutation(8)
def constant(model, feeds, rng):
    tensor = rng.choice(_constants(model))
    with contextlib.suppress(ValueError, TypeError, KeyError):  # An earlier mutation has made it unreadable.
        tensor.CopyFrom(numpy_helper.from_array(_spoiled_array(numpy_helper.to_array(tensor), rng), tensor.name))


@mutation(1)
def constant_header(model, feeds, rng):
    tensor = rng.choice(_constants(model))
    if rng.random() < 0.5:
        _spoil_list(tensor.dims, lambda: _integer(rng), rng)
    else:
        tensor.data_type = rng.randrange(30)


@mutation(8)
def feed(model, feeds, rng):
    """The declaration follows the input, so that it gets past the first check."""
    value = rng.choice([value for value in model.graph.input if isinstance(feeds.get(value.name), np.ndarray)])
    old, new = feeds[value.name], _spoiled_array(feeds[value.name], rng)
    feeds[value.name] = new
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        shape = rng.choice([new.shape, [None] * new.ndim, [None] * new.ndim, None])
        value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(new.dtype), shape))


@mutation(2)
def declaration(model, feeds, rng):
    declared = rng.choice([value for g in _graphs(model.graph) for value in (*g.input, *g.output)]).type.tensor_type
    if rng.random() < 0.3:
        declared.elem_type = rng.randrange(30)
    else:
        rng.choice(declared.shape.dim).dim_value = _integer(rng)


@mutation(3)
def wiring(model, feeds, rng):
    nodes = _nodes(model)
    names = [name for node in nodes for name in (*node.input, *node.output)]
    node = rng.choice(nodes)
    _spoil_list(node.input if rng.random() < 0.8 else node.output, lambda: rng.choice([*names, "", "", "stray"]), rng)


@mutation(1)
def operator(model, feeds, rng):
    rng.choice(_nodes(model)).op_type = rng.choice(sorted(_schemas()))


@mutation(2)
def opset(model, feeds, rng):
    rng.choice(model.opset_import).version = rng.randrange(-1, 30)
    model.ir_version = rng.choice([model.ir_version, model.ir_version, rng.randrange(15)])
