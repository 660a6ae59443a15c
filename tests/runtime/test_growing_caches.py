"""A state's caches grow in place, and a token's result does not depend on the run that it is in."""

import itertools

import numpy as np
import pytest
from support.decoders import CACHES, DEPTH, KEY_HEADS, SPELLINGS, decoder, feeds
from support.models import INVALID, refused

import clika_core as clika
from clika_cpu.loader.program import NativeProgram

IDS = np.random.default_rng(1).integers(0, 50, 420)


def in_chunks(graph, *ends):
    state = graph.new_state(CACHES)
    runs = (graph.run(feeds(IDS[a:b], a), state=state) for a, b in itertools.pairwise((0, *ends)))
    return np.concatenate([logits[0] for (logits,) in runs]), state


def has_spare_room(state):
    return state.nbytes > sum(state[name].astype(np.float32).nbytes for name in CACHES)


@pytest.mark.parametrize(("spelling", "dtype"), [*((name, np.float32) for name in SPELLINGS), ("concat", np.float16)])
def test_chunks_and_threads_change_no_bit(spelling, dtype):
    model = decoder(spelling, dtype)
    whole, _ = in_chunks(clika.load(model, threads=1), 420)
    pieces, state = in_chunks(clika.load(model, threads=3), 1, 2, 9, 127, 128, 129, 300, 301, 304, 419, 420)
    assert pieces.tobytes() == whole.tobytes()
    assert has_spare_room(state)
    expected, plain = in_chunks(clika.load(model, jit=False), 200, 420)
    # A plain run rounds its own new keys only as it gives them out, and the logits reach 20.
    tolerance = 0.1 if dtype == np.float16 else 2e-4
    np.testing.assert_allclose(whole, expected, atol=tolerance)
    np.testing.assert_allclose(state["past_v1"], plain["past_v1"], atol=tolerance, strict=True)


@pytest.fixture(scope="module")
def graph():
    return clika.load(decoder("grouped"), threads=2)


def test_a_refusal_a_copy_and_a_cut_leave_the_past_alone(graph):
    expected, _ = in_chunks(graph, 12)
    _, state = in_chunks(graph, 10)
    twin = state.copy()
    with refused(INVALID, "out of range"):
        graph.run(feeds([3, 77], 10), state=state)
    twin.truncate(4)
    graph.run(feeds([7] * 8, 4), state=twin)
    np.testing.assert_array_equal(graph.run(feeds(IDS[10:12], 10), state=state)[0][0], expected[10:])
    state.truncate(3)
    np.testing.assert_array_equal(graph.run(feeds(IDS[3:12], 3), state=state)[0][0], expected[3:])
    assert has_spare_room(state)


@pytest.mark.parametrize("room", [0, 16], ids=["padded", "fixed size"])
def test_caches_that_are_not_only_appended_to_give_what_plain_runs_do(graph, room):
    past = {name: np.zeros((2, KEY_HEADS, room, DEPTH), np.float32) for name in CACHES}
    state, mask = graph.new_state(CACHES, past), np.array([[1, 1, 1], [1, 1, room > 0]], np.int64)
    for ids in (IDS[:6].reshape(2, 3), IDS[6:8, None], IDS[8:10, None]):
        expected, *presents = graph.run({"ids": ids, "mask": mask} | past)
        np.testing.assert_array_equal(graph.run({"ids": ids, "mask": mask}, state=state)[0], expected)
        past, mask = dict(zip(CACHES, presents, strict=True)), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    np.testing.assert_array_equal(state["past_k1"], past["past_k1"])


def test_a_compiled_file_keeps_the_plans_for_a_state(graph, tmp_path, monkeypatch):
    expected, _ = in_chunks(graph, 5, 6)
    graph.save_compiled(tmp_path / "decoder")
    monkeypatch.delattr("clika_core._compiler.planner.Planner")
    np.testing.assert_array_equal(in_chunks(clika.load_compiled(tmp_path / "decoder"), 5, 6)[0], expected)


@pytest.mark.parametrize("spelling", ["grouped", "concat"])
def test_runs_together_give_the_bits_of_separate_runs(spelling, monkeypatch):
    graph, lengths = clika.load(decoder(spelling), threads=2), [300, 127, *range(1, 18)]
    states = [in_chunks(graph, length)[1] for length in lengths]
    twins, walks = [state.copy() for state in states], []
    jointly = NativeProgram._run_jointly
    monkeypatch.setattr(NativeProgram, "_run_jointly", lambda *args: walks.append(len(args[1])) or jointly(*args))
    for step in range(3):
        counts = [3 if run == step else 1 for run in range(len(states))]
        inputs = [feeds(IDS[seen + 50 :][:count], seen) for seen, count in zip(lengths, counts, strict=True)]
        with refused(INVALID, "out of range"):
            graph.run_many([*inputs[:-1], feeds([99], lengths[-1])], states)
        for (logits,), given, twin in zip(graph.run_many(inputs, states), inputs, twins, strict=True):
            np.testing.assert_array_equal(logits, graph.run(given, state=twin)[0], strict=True)
        lengths = np.add(lengths, counts)
    assert 16 in walks


def test_ranges_are_recorded_for_the_models_own_values(graph):
    _, state = in_chunks(graph, 4)
    graph.run(feeds(IDS[4:5], 4), state=state, options=clika.ExecutionOptions(dump_minmax=True))
    assert "present_k0" in str(graph.executor.minmax)
    graph.run(feeds(IDS[5:6], 5), state=state)
    assert has_spare_room(state) and state["past_k0"].shape[2] == 6


def test_the_placement_report_is_of_the_plan_that_served_last():
    graph = clika.load(decoder("concat"))
    plain = str(graph.placement_report())
    in_chunks(graph, 4)
    assert str(graph.placement_report()) != plain
    graph.run(feeds(IDS[:2], 0) | {name: np.zeros((1, KEY_HEADS, 0, DEPTH), np.float32) for name in CACHES})
    assert str(graph.placement_report()) == plain
