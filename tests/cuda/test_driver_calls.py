"""What a run asks of the driver, from the stub's log."""

import pytest
from support.cuda_stub import stub
from support.decoders import CACHES, decoder, feeds
from support.runtime import floats, model

import clika_core as clika


@pytest.fixture
def driver():
    with stub() as driver:
        yield driver


def test_a_repeated_shape_is_one_launch_with_no_allocation(driver):
    text = "(float[N,3] x) => (float[N,3] y) { a = MatMul(x, w) b = Abs(a) c = MatMul(b, w) y = Abs(c) }"
    with clika.load(model(text, w=floats(3, 3)), "cuda") as graph:
        *_, counts = (driver.count(lambda: graph.run([floats(2, 3)])) for _ in range(5))
    assert (counts.launches, counts.graph_launches, counts.allocations, counts.waits) == (1, 1, 0, 1)


def test_one_recording_serves_token_after_token(driver):
    with clika.load(decoder("grouped"), "cuda", cpu_fallback=False) as graph:
        state = graph.new_state(CACHES)
        graph.run(feeds([1] * 300, 0), state=state)
        counts = [driver.count(lambda n=n: graph.run(feeds([1], n), state=state)) for n in range(300, 330)]
    assert sum(count.captures for count in counts) == 1
    assert {(count.launches, count.graph_launches, count.allocations) for count in counts[4:]} == {(1, 1, 0)}
