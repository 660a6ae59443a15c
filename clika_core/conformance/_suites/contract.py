"""ModelGraph's promises about memory, streams and moves, which rest on the backend. They need a float32 Add."""

from __future__ import annotations

import concurrent.futures
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx.parser

from clika_core._errors import ClikaError, Status
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import Array
from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._comparison import Mismatch, compare, require
from clika_core.conformance._suites import memory

COLUMNS = 37  # No multiple of a vector's width, so that a kernel which rounds up writes past the end.
GUARD = np.float32(-12345)
WEIGHT = np.arange(COLUMNS, dtype=np.float32)
_MODEL = f"""
    <ir_version: 8, opset_import: ["" : 17]>
    contract (float[N,{COLUMNS}] x) => (float[N,{COLUMNS}] y, float[N,{COLUMNS}] z, float[N,{COLUMNS}] x,
                                        float[{COLUMNS}] w) {{
        y = Add(x, w)
        z = Add(y, x)
    }}"""
Promise = Callable[[ModelGraph], None]
_PROMISES: list[Promise] = []


def cases() -> Iterator[Case]:
    yield from (Case(f"contract/{promise.__name__}", _OnNewGraph(promise)) for promise in _PROMISES)
    yield from memory.cases()


class _OnNewGraph:
    def __init__(self, promise: Promise) -> None:
        self._promise = promise

    def __call__(self, settings: Settings) -> None:
        model = onnx.parser.parse_model(_MODEL)
        model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
        with settings.load(model) as graph:
            self._promise(graph)


def _promise(function: Promise) -> Promise:
    _PROMISES.append(function)
    return function


def _sample(rows: int = 3) -> Array:
    return np.random.default_rng(rows).integers(-99, 100, (rows, COLUMNS)).astype(np.float32)


def _expected(x: Array) -> list[Array]:
    return [x + WEIGHT, x + WEIGHT + x, x, WEIGHT]


def _buffers(x: Array) -> list[Array]:
    return [np.full_like(output, GUARD) for output in _expected(x)]


def _check(outputs: Sequence[Any], x: Array) -> None:
    compare("the outputs", list(outputs), _expected(x))


def _serves(graph: ModelGraph, rows: int = 3) -> None:
    _check(graph.run([_sample(rows)]), _sample(rows))


def _downloaded(graph: ModelGraph, tensors: Sequence[Any]) -> list[Array]:
    require(all(graph.device.adopt(x) is not None for x in tensors), f"an output is not on {graph.device}")
    return [graph.device.download(tensor) for tensor in tensors]


def _refused(what: str, call: Callable[[], object]) -> None:
    try:
        call()
    except ClikaError as error:
        require(error.code is Status.INVALID_ARGUMENT, f"{what} is refused with {error.code.name}: {error}")
    else:
        raise Mismatch(f"{what} is not refused")


@_promise
def any_size_is_served(graph: ModelGraph) -> None:
    for rows in (3, 1, 0, 1025, 3):
        _serves(graph, rows)


@_promise
def host_inputs_may_have_any_layout(graph: ModelGraph) -> None:
    x = _sample()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    _serves(graph)
    for given in (np.asfortranarray(x), x[::-1, ::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4"), unaligned):
        _check(graph.run([given]), np.array(given, np.float32))


@_promise
def inputs_are_left_unchanged(graph: ModelGraph) -> None:
    on_host, on_device = _sample(), graph.device.upload(_sample())
    graph.run([on_host])
    graph.run([on_device])
    compare("the inputs after a run", [on_host, graph.device.download(on_device)], [_sample(), _sample()])


@_promise
def host_outputs_are_fresh(graph: ModelGraph) -> None:
    x = _sample()
    first, second = graph.run([x]), graph.run([x])
    pairs = itertools.combinations([x, *first, *second], 2)
    require(not any(np.shares_memory(*pair) for pair in pairs), "an output shares memory with another array")
    for output in second:
        output.fill(GUARD)
    _serves(graph)
    _serves(graph, 4)
    _check(first, x)


@_promise
def device_inputs_give_fresh_device_outputs(graph: ModelGraph) -> None:
    device, x = graph.device, graph.device.upload(_sample())
    first, second = graph.run([x]), graph.run([x])
    for output, guards in zip(second, _buffers(_sample()), strict=True):
        device.copy(device.upload(guards), output)
    _check(_downloaded(graph, graph.run([x])), _sample())
    graph.run([device.upload(-_sample())])
    _check(_downloaded(graph, first), _sample())


@_promise
def outputs_outlive_the_graph(graph: ModelGraph) -> None:
    device = graph.device
    on_host, on_device = graph.run([_sample()]), graph.run([device.upload(_sample())])
    graph.close()
    _check(on_host, _sample())
    _check([device.download(output) for output in on_device], _sample())


@_promise
def host_buffers_are_filled_between_their_guards(graph: ModelGraph) -> None:
    x = _sample()
    for inner in (np.s_[COLUMNS:-COLUMNS], np.s_[::3]):
        blocks = [np.full((*output.shape[:-1], 3 * COLUMNS), GUARD) for output in _expected(x)]
        buffers = [block[..., inner] for block in blocks]
        outputs = graph.run([x], buffers)
        require(all(map(np.shares_memory, outputs, buffers)), "the outputs do not alias the bound buffers")
        _check(buffers, x)
        for block in blocks:
            block[..., inner] = GUARD
            require((block == GUARD).all(), "a guard value next to a bound buffer was overwritten")


@_promise
def device_buffers_are_filled_between_their_guards(graph: ModelGraph) -> None:
    """Tensors that cannot be sliced get no guards, as a caller cannot have any memory right next to them."""
    device, x = graph.device, _sample()
    margin = 32 if hasattr(device.upload(x), "__getitem__") else 0
    expected = [np.pad(y, [(margin, margin)] + [(0, 0)] * (y.ndim - 1), constant_values=GUARD) for y in _expected(x)]
    blocks = [device.upload(np.full_like(block, GUARD)) for block in expected]
    buffers = [block[margin:-margin] for block in blocks] if margin else blocks
    outputs = graph.run([device.upload(x)], buffers)
    require(all(map(device.overlaps, outputs, buffers)), "the outputs do not alias the bound buffers")
    compare("the buffers and their guards", _downloaded(graph, blocks), expected)


@_promise
def buffers_and_inputs_may_be_on_different_sides(graph: ModelGraph) -> None:
    x = _sample()
    on_host, on_device = _buffers(x), [graph.device.upload(buffer) for buffer in _buffers(x)]
    graph.run([graph.device.upload(x)], on_host)
    _check(on_host, x)
    graph.run([x], on_device)
    _check(_downloaded(graph, on_device), x)


@_promise
def unbound_outputs_come_back_fresh(graph: ModelGraph) -> None:
    x, z = _sample(), _buffers(_sample())[1]
    outputs = graph.run({"x": x}, {"z": z})
    _check(outputs, x)
    require([np.shares_memory(y, z) for y in outputs] == [False, True, False, False], "only z may alias its buffer")


@_promise
def bad_buffers_are_refused(graph: ModelGraph) -> None:
    upload = graph.device.upload
    x, buffer = upload(_sample()), upload(_sample())
    _refused("a buffer that is the input", lambda: graph.run({"x": x}, {"y": x}))
    _refused("one buffer for two outputs", lambda: graph.run({"x": x}, {"y": buffer, "z": buffer}))
    _refused("a buffer of another shape", lambda: graph.run({"x": x}, {"y": upload(_sample(2))}))
    if hasattr(x, "__getitem__"):
        block = upload(_sample(96))
        _refused("a buffer that overlaps the input", lambda: graph.run({"x": block[:64]}, {"y": block[32:]}))
    _serves(graph)


@_promise
def runs_are_ordered_on_a_stream(graph: ModelGraph) -> None:
    device, stream, x = graph.device, graph.device.stream(), _sample(1025)
    graph.to(stream)
    _serves(graph)
    with device.activate(stream):
        tensor = device.upload(x)
    for _ in range(8):
        tensor = graph.run([tensor])[0]
    stream.synchronize()
    compare("the end of a chain of runs", device.download(tensor), x + 8 * WEIGHT)
    _serves(graph.to(device))


@_promise
def moves_to_the_cpu_and_back(graph: ModelGraph) -> None:
    for place in ("cpu", graph.device):
        require(graph.to(place).device == place, f"after a move to {place}, the graph is on {graph.device}")
        _serves(graph)


@_promise
def serves_many_threads_at_once(graph: ModelGraph) -> None:
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(_serves, itertools.repeat(graph), [1, 300, 7, 300] * 10))


@_promise
def survives_pickling(graph: ModelGraph) -> None:
    with pickle.loads(pickle.dumps(graph)) as twin:
        require(twin.device == graph.device, f"the copy is on {twin.device}")
        graph.close()
        _serves(twin)
