"""What a device or its driver cannot hold: work-groups, local memory, arguments, buffers and float64."""

import attrs
import numpy as np
import pytest
from support.accelerators import check, opened
from support.gpu_cases import SAMPLES
from support.jit.cases import Case, fed, normal, weights
from support.runtime import W, affine, equal, floats, refused

import clika_core as clika
from clika_core.gpu import _executable

cl = pytest.importorskip("pyopencl")
arrays = pytest.importorskip("pyopencl.array")
FACTS = cl.kernel_work_group_info
LAYER = Case("t = MatMul(a, w) y = Softmax(t)", a=normal("M", 20), w=weights(20, 40), tolerance=4)


@pytest.fixture
def device():
    with opened("tiled") as device:
        yield device


@pytest.fixture
def launches(device, monkeypatch):
    """For each kind of kernel, the work-groups that it was launched with."""
    seen, launch = {}, device._launch

    def noted(kernel, threads, *arguments):
        seen.setdefault(kernel.function_name.rpartition("_")[0], set()).add(threads)
        launch(kernel, threads, *arguments)

    monkeypatch.setattr(device, "_launch", noted)
    return seen


def _driver_says(monkeypatch, fact, answer):
    """`answer` gets the kernel and the real driver's answer."""
    real = cl.Kernel.get_work_group_info

    def ask(kernel, asked, device):
        return answer(kernel, real(kernel, asked, device)) if asked == fact else real(kernel, asked, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", ask)


def test_only_the_kernel_that_the_driver_limits_gets_fewer_threads(device, launches, monkeypatch):
    _driver_says(monkeypatch, FACTS.WORK_GROUP_SIZE, lambda k, real: 96 if "matmul" in k.function_name else real)
    check(LAYER, device, dynamic=True)
    assert launches == {"matmul": {64}, "reduce": {256}}


def test_local_memory_that_the_driver_adds_is_made_room_for(device, launches, monkeypatch):
    added = device.target.local_memory - 600
    _driver_says(monkeypatch, FACTS.LOCAL_MEM_SIZE, lambda kernel, real: real + added)
    check(Case("y = ReduceMax(a)", a=normal(2000)), device, dynamic=False)
    assert launches == {"reduce": {128}}


def test_a_limit_that_shows_only_with_64_bit_positions_is_met_in_the_run(device, launches, monkeypatch):
    texts, build = [], device.build
    monkeypatch.setattr(_executable, "NARROW_LIMIT", 2000)
    monkeypatch.setattr(device, "build", lambda text, kernels: texts.append(text) or build(text, kernels))
    _driver_says(monkeypatch, FACTS.WORK_GROUP_SIZE, lambda _, real: 32 if "i64 idx" in texts[-1] else real)
    check(Case("y = Neg(a)", a=normal("N", "N")), device, dynamic=True)
    assert launches == {"map": {256, 32}}


def test_a_strided_copy_meets_the_limit_too(device, launches, monkeypatch):
    _driver_says(monkeypatch, FACTS.WORK_GROUP_SIZE, lambda *_: 8)
    x = floats(5, 7)
    equal([device.download(device.upload(x)[::-1, ::2])], [x[::-1, ::2]])
    assert launches == {"map": {8}}


def test_a_kernel_that_never_fits_leaves_its_nodes_to_the_cpu(device, monkeypatch):
    device.target = attrs.evolve(device.target, threads=2)
    _driver_says(monkeypatch, FACTS.LOCAL_MEM_SIZE, lambda *_: 1 << 30)
    with refused("UNIMPLEMENTED", "any size of work-group"):
        clika.load(affine(), device, cpu_fallback=False)
    x = floats(4, 3)
    with pytest.warns(RuntimeWarning):
        equal(clika.load(affine(), device).run([x, x]), [x * W, x * W + x])


def test_arguments_that_cannot_be_split_are_refused_by_name(device):
    device.target = attrs.evolve(device.target, parameter_bytes=24)
    scan = next(case for case in SAMPLES if case.kernel == "scan")
    with refused("UNIMPLEMENTED", "bytes of arguments", "limit of 24"):
        check(scan, device, dynamic=True)


def test_a_weight_past_the_largest_buffer_stays_on_the_cpu(device):
    device.target = attrs.evolve(device.target, largest_buffer=1000)
    table, rows = weights(100, 4), np.int64([3, 99])
    model = Case("t = Gather(w, i) y = Neg(t)", i=fed(rows), w=table).model(dynamic=False)
    with pytest.warns(RuntimeWarning, match="Gather"):
        graph = clika.load(model, device)
    equal(graph.run([rows]), [-table[rows]])
    gather, negation = graph.placement_report()
    assert (gather.device, negation.device) == ("cpu", device)
    assert "1600 bytes" in gather.reason


def test_a_real_power_of_integers_needs_float64(device):
    device.target = attrs.evolve(device.target, has_float64=False)
    with refused("UNIMPLEMENTED", "needs float64"):
        check(Case("y = Pow(a, b)", a=fed([2**24 + 1]), b=fed(np.float32([1]))), device, dynamic=False)


def test_tensors_may_lie_in_sub_buffers_and_at_any_element(device):
    """A sub-buffer must start at a multiple of the device's alignment, so clika makes none for a tensor's offset."""
    x, alignment = floats(4, 3), device.native.mem_base_addr_align // 8
    whole = arrays.to_device(device.queue, np.zeros(alignment, np.float32))
    part = arrays.Array(device.queue, x.shape, x.dtype, data=whole.data.get_sub_region(alignment, x.nbytes))
    unaligned = arrays.Array(device.queue, x.shape, x.dtype, data=whole.data, offset=2 * alignment + 4)
    part.set(x)
    with clika.load(affine(), device) as graph:
        graph.run({"x": part, "b": part}, {"z": unaligned})
        y, _ = graph.run([unaligned, part])
    equal([y.get(), part.get()], [(x * W + x) * W, x])
    assert np.count_nonzero(whole.get()) == np.count_nonzero(x) + np.count_nonzero(x * W + x)
