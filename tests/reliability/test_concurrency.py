"""Many threads and many graphs share one pool, which costs nothing while it is idle."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import alone, thread_count
from support.service import answer, network

import clika_core as clika
from clika_core._runtime.threads import available_cpus

ROWS = (1, 7, 64, 333, 1000)


@pytest.mark.parametrize("graphs", [1, 8])
def test_eight_threads_get_the_bits_of_one_caller_on_one_thread(graphs):
    with clika.load(network(), threads=1) as single:
        expected = {rows: answer(single, rows) for rows in ROWS}
    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(lambda i: clika.load(network(), threads=2 + i * 9), range(graphs)))
        calls = [(served[i % graphs], ROWS[i % len(ROWS)]) for i in range(400)]
        assert all(pool.map(lambda call: answer(*call) == expected[call[1]], calls))


def test_a_graph_may_move_and_close_under_its_callers():
    graph = clika.load(network())
    expected, served = answer(graph), threading.Semaphore(0)

    def call_until_closed():
        with pytest.raises(clika.ClikaError) as caught:
            while answer(graph) == expected:
                served.release()
        return caught.value.code

    with ThreadPoolExecutor(8) as pool, graph:
        callers = [pool.submit(call_until_closed) for _ in range(8)]
        for _ in range(20):
            assert served.acquire(timeout=300)
            graph.to(graph.device.stream())
    assert {caller.result() for caller in callers} == {clika.Status.FAILED_PRECONDITION}


def share_one_pool_then_idle():
    before, barrier = thread_count(), threading.Barrier(8)

    def serve(_):
        barrier.wait()
        graph = clika.load(network(), threads=500)
        answer(graph, 1000)
        return graph

    with ThreadPoolExecutor(8) as pool:
        graphs = list(pool.map(serve, range(8)))
    time.sleep(0.3)
    assert thread_count() - before == len(os.sched_getaffinity(0)) - 1
    start = time.process_time()
    time.sleep(1)
    assert time.process_time() - start < 0.01
    assert len({answer(graph, 1000) for graph in graphs}) == 1


def test_graphs_share_one_worker_for_each_core_and_those_sleep_when_idle():
    alone(share_one_pool_then_idle)


def work_on_one_core():
    """The workers were made for all cores, and now have to take turns with their caller."""

    def cost(graph):
        start = time.process_time()
        for _ in range(300):
            answer(graph, 1000)
        return time.process_time() - start

    single, shared = (clika.load(network(), threads=threads) for threads in (1, None))
    assert answer(single) == answer(shared)
    core = {min(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    assert cost(shared) < 5 * cost(single)


def test_more_threads_than_cores_do_not_collapse():
    alone(work_on_one_core)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_default_thread_count_follows_the_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path, tmp_path / "membership") == expected
