"""The four forms of run, the tensors that they take, and their refusals."""

import concurrent.futures
import itertools
import pickle
import threading

import numpy as np
import pytest
from support.fake_device import Plugin, registered
from support.runtime import W, affine, equal, floats, model, refused, serves_affine

import clika_core as clika
from clika_core.backend import Kernel

X, B = floats(2, 3), floats(2, 3) + 1
EXPECTED = [X * W, X * W + B]


@pytest.fixture(scope="module", params=[True, False], ids=["jit", "numpy"])
def graph(request):
    """Warm, so that the short way through a run is what is tested; it must still serve after each refusal."""
    with clika.load(affine(), jit=request.param) as graph:
        serves_affine(graph)
        yield graph


class Foreign:
    """An array of another library, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OpenClArray:
    queue = None

    def get(self):
        return X.copy()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def test_inputs_come_as_a_list_or_a_dict(graph):
    for inputs in ([X, B], (X, B), {"b": B, "x": X}):
        equal(graph.run(inputs), EXPECTED)


@pytest.mark.parametrize(
    "x",
    [
        Foreign(X),
        Foreign(read_only(X)),
        OpenClArray(),
        X.tolist(),
        X.astype(int).tolist(),
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(X.dtype.newbyteorder()),
        read_only(X),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.view(type("Subclass", (np.ndarray,), {})),
    ],
)
def test_a_tensor_may_be_of_any_kind_and_layout(graph, x):
    equal(graph.run([x, B]), EXPECTED)


def test_python_scalars_take_the_declared_type():
    graph = clika.load(model("(float x, int8 n) => (float y, int8 m) { y = Neg(x) m = Neg(n) }"))
    equal(graph.run([1.5, 2]), [np.float32(-1.5), np.int8(-2)])
    equal(graph.run([np.float32(1.5), np.int8(2)]), [np.float32(-1.5), np.int8(-2)])
    for n in (2.5, 300, "2", None):
        with refused("INVALID_ARGUMENT", "'n'", "int8"):
            graph.run([1.5, n])


@pytest.mark.parametrize(
    ("inputs", "fragments"),
    [
        ([X], ["expected 2 inputs", "'x', 'b'", "found 1"]),
        ([X, B, B], ["expected 2 inputs", "found 3"]),
        ({"x": X}, ["missing input 'b'"]),
        ({"x": X, "c": B}, ["no input 'c'", "'x', 'b'"]),
        ({"x": X, "b": B, "c": B}, ["no input 'c'"]),
        (X, ["list or a dict", "ndarray"]),
        (None, ["list or a dict", "NoneType"]),
        ([X, None], ["'b'"]),
        ([X, [[1, 2, 3], [4]]], ["'b'"]),
        ([X.astype(np.float64), B], ["'x'", "float32", "found float64", ".astype('float32')"]),
        ([floats(2, 4), B], ["x: float32[N, 3]", "[2, 4]"]),
        ([X[0], B], ["[3]", "batch axis"]),
        ([X, floats(5, 3)], ["Add node 'z'", "2", "5"]),
    ],
)
def test_a_refusal_names_what_was_expected_and_what_was_found(graph, inputs, fragments):
    with refused("INVALID_ARGUMENT", *fragments):
        graph.run(inputs)
    serves_affine(graph)


@pytest.mark.parametrize("jit", [True, False])
def test_an_index_out_of_range_is_refused(jit):
    graph = clika.load(model("(int64[N] at) => (float[N] picked) { picked = Gather(w, at) }", w=W), jit=jit)
    for index in (3, -4, 2**40):
        with refused("INVALID_ARGUMENT", "'picked'"):
            graph.run([np.array([0, index])])
    equal(graph.run([np.array([2, -3])]), [W[[2, 0]]])


@pytest.mark.parametrize("jit", [True, False])
def test_a_result_too_large_for_memory_is_refused(jit):
    graph = clika.load(model("(int64[2] shape) => (float[?,?] y) { y = Expand(w, shape) }", w=W[:1]), jit=jit)
    with refused("RESOURCE_EXHAUSTED"):
        graph.run([np.array([2**25, 2**25])])
    equal(graph.run([np.array([1, 1])]), [W[None, :1]])


def test_a_missing_file_is_not_found(tmp_path):
    with refused("NOT_FOUND", "absent.onnx"):
        clika.load(tmp_path / "absent.onnx")


def test_a_broken_file_is_invalid(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(affine().SerializeToString()[:40])
    with refused("INVALID_ARGUMENT", "cut.onnx"):
        clika.load(tmp_path / "cut.onnx")


def test_an_error_crosses_processes_with_its_code():
    twin = pickle.loads(pickle.dumps(clika.ClikaError(clika.Status.UNAVAILABLE, "why")))
    assert (twin.code, str(twin)) == (clika.Status.UNAVAILABLE, "why")


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("optimize", [True, False])
def test_outputs_alias_no_input_weight_other_output_or_later_run(jit, optimize):
    text = """(float[N,3] x) => (float[N,3] x, float[3] w, float[3,N] view, float[N,3] y, float[N,3] y, float[N,3] same,
                                 float[3] folded, int64[2] shape) {
        view = Transpose(x)  y = Neg(x)  same = Identity(y)  folded = Neg(w)  shape = Shape(x)
    }"""
    graph, x = clika.load(model(text, w=W), jit=jit, optimize=optimize), X.copy()
    expected = [X, W, X.T, -X, -X, -X, -W, np.array([2, 3])]
    first, second = graph.run([x]), graph.run([x])
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([x, *first, *second], 2))
    for output in second:
        output[...] = 99
    equal(graph.run([x]), expected)
    equal([x, *first], [X, *expected])


def test_results_land_in_a_list_of_buffers(graph):
    buffers = [np.empty((3, 2), np.float32).T, np.empty_like(X)]
    outputs = graph.run([X, B], [buffers[0], Foreign(buffers[1])])
    equal(buffers, EXPECTED)
    assert all(map(np.shares_memory, outputs, buffers))


def test_an_output_that_a_dict_leaves_unbound_comes_back_fresh(graph):
    z = np.empty_like(X)
    outputs = graph.run({"x": X, "b": B}, {"z": z})
    equal(outputs, EXPECTED)
    assert [np.shares_memory(output, z) for output in outputs] == [False, True]


BLOCK = np.zeros((4, 3), np.float32)


@pytest.mark.parametrize(
    ("second", "fragments"),
    [
        (np.zeros((3, 3), np.float32), ["float32[2, 3]", "float32[3, 3]"]),
        (np.zeros((2, 3)), ["float32[2, 3]", "float64[2, 3]"]),
        (read_only(X), ["read-only"]),
        (Foreign(read_only(X)), ["read-only"]),
        (X, ["overlaps an input"]),
        (B[::-1], ["overlaps an input"]),
        (BLOCK[1:3], ["overlaps the one for output 'y'"]),
        (np.lib.stride_tricks.as_strided(BLOCK[3], (2, 3), (0, 4)), ["overlaps itself"]),
        (np.lib.stride_tricks.as_strided(BLOCK[2], (2, 3), (4, 4)), ["overlaps itself"]),
        (X.tolist(), ["must be an array", "list"]),
    ],
)
def test_a_bad_buffer_is_refused_before_any_is_written(graph, second, fragments):
    with refused("INVALID_ARGUMENT", "'z'", *fragments):
        graph.run([X, B], [BLOCK[:2], second])
    assert not BLOCK.any()
    serves_affine(graph)


def test_a_buffer_may_not_overlap_an_input_that_had_to_be_converted(graph):
    swapped = X.astype(X.dtype.newbyteorder())
    with refused("INVALID_ARGUMENT", "overlaps an input"):
        graph.run({"x": swapped, "b": B}, {"y": swapped.view(np.float32)})


def test_interleaved_buffers_do_not_overlap(graph):
    block = np.empty((2, 6), np.float32)
    equal(graph.run([X, B], [block[:, ::2], block[:, 1::2]]), EXPECTED)


@pytest.mark.parametrize(("bound", "fragment"), [([BLOCK[:2]], "expected 2 outputs"), ({"x": BLOCK}, "no output 'x'")])
def test_buffers_must_match_the_outputs(graph, bound, fragment):
    with refused("INVALID_ARGUMENT", fragment, "'y', 'z'"):
        graph.run([X, B], bound)


def test_many_threads_may_run_at_once(graph):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(serves_affine, itertools.repeat(graph), [rows % 50 for rows in range(400)]))


@pytest.mark.parametrize("change", [lambda graph: graph.close(), lambda graph: graph.to(graph.device.stream())])
def test_to_and_close_wait_for_running_calls(change):
    entered, release = threading.Event(), threading.Event()

    def held_up(x):
        entered.set()
        assert release.wait(60)
        return -x

    with registered(Plugin("cpu", kernels=[Kernel("Wait", held_up, domain="my")])):
        graph = clika.load(model("(float[3] x) => (float[3] y) { a = my.Wait(x) y = Mul(a, w) }", w=W))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        call = pool.submit(graph.run, [W])
        assert entered.wait(60)
        changing = pool.submit(change, graph)
        still_waiting = concurrent.futures.wait([changing], timeout=0.1).not_done
        release.set()
        changing.result()
        assert still_waiting
        equal(call.result(), [-W * W])


def test_sequences_optionals_and_strings_go_in_and_out():
    text = """(seq(float[?]) items, optional(float[3]) maybe, string[N] words)
            => (seq(float[?]) more, bool has, string[N] same) {
        more = SequenceInsert(items, w)  has = OptionalHasElement(maybe)  same = Identity(words)
    }"""
    graph = clika.load(model(text, w=W))
    for maybe, words in ((None, ["ä", "b"]), (W, np.array(["ä", "b"])), (W, np.array(["ä".encode(), b"b"], object))):
        more, has, same = graph.run([[X[0]], maybe, words])
        equal(more, [X[0], W])
        equal([has, same], [np.array(maybe is not None), np.array(["ä", "b"], object)])
        assert not np.shares_memory(more[0], X)
