"""Many requests on one model."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.language_models import write_decoder

import clika_core as clika
from clika_core.text import LanguageModel, _prefixes
from clika_core.text._decoder import Decoder
from clika_transforms.quantize import quantize

PROMPTS = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (1, 2, 7, 20, 33, 90, 150, 300)]


def sample(model, prompt):
    return model.generate(prompt, max_tokens=24, temperature=1, seed=len(prompt), stop=())


def ids_of(reply):
    return [token.id for token in reply]


def live_states():
    return sum(isinstance(thing, clika.State) for thing in gc.get_objects())


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the pieces of each step."""
    lengths, run = [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda self, x: lengths.append([len(p.ids) for p in x]) or run(self, x))
    return lengths


@pytest.mark.parametrize("kind", ["genai", "hybrid", "dynamic int8"])
def test_a_reply_depends_neither_on_other_threads_nor_on_the_cache(tmp_path, steps, kind):
    write_decoder(tmp_path, kind)
    if kind == "dynamic int8":
        quantize(tmp_path / "model.onnx", to="int8-dynamic").save(tmp_path / "model.onnx")
    with LanguageModel.open(tmp_path, threads=1) as model:
        alone = [ids_of(sample(model, prompt)) for prompt in PROMPTS]
        again = [sample(model, prompt) for prompt in PROMPTS]
        assert [ids_of(reply) for reply in again] == alone
        assert again[-1].reused_tokens >= 256
    with LanguageModel.open(tmp_path, threads=1) as model, ThreadPoolExecutor(8) as pool:
        steps.clear()
        assert list(pool.map(ids_of, [sample(model, prompt) for prompt in PROMPTS])) == alone
    assert max(map(len, steps)) == 8


def test_a_long_prompt_does_not_stall_a_running_reply(model, steps):
    running = sample(model, PROMPTS[0])
    next(running)
    next(sample(model, PROMPTS[-1]))
    assert steps[1:] == [[1, 128], [1, 128], [1, 44]]


@pytest.mark.parametrize("kind", ["genai", "hybrid"])
def test_earlier_turns_are_not_computed_again(tmp_path, steps, kind):
    with LanguageModel.open(write_decoder(tmp_path, kind), threads=1) as model:
        chat = [{"role": "user", "content": "Tell me a long story. " * 5}]
        list(model.chat(chat, max_tokens=5))
        steps.clear()
        second = model.chat(
            [*chat, {"role": "assistant", "content": "No"}, {"role": "user", "content": "?"}], max_tokens=1
        )
        list(second)
    assert sum(map(sum, steps)) == second.prompt_tokens - second.reused_tokens < 35


def test_abandoned_replies_free_their_states_and_the_prefix_cache_is_bounded(model, monkeypatch):
    monkeypatch.setattr(_prefixes, "MOST_ENTRIES", 3)
    gc.collect()
    before, closed = live_states(), []
    for number in range(30):
        reply = model.generate([number] * 20, max_tokens=3, stop=())
        next(reply)
        if number % 3 == 0:
            list(reply)
        elif number % 3 == 1:
            reply.close()
            closed.append(reply)
    del reply
    assert live_states() - before == 3
    assert [(list(reply), reply.finish_reason) for reply in closed] == [([], "closed")] * 10


@pytest.mark.parametrize("failure", [clika.ClikaError(clika.Status.INTERNAL, "planted"), KeyboardInterrupt()])
def test_a_failed_step_harms_no_other_request(model, monkeypatch, failure):
    expected, run = ids_of(sample(model, PROMPTS[2])), Decoder.run

    def run_then_fail(self, pieces):
        results = run(self, pieces)
        if any(piece.ids == [7, 7] for piece in pieces):
            raise failure
        return results

    monkeypatch.setattr(Decoder, "run", run_then_fail)
    innocent = sample(model, PROMPTS[2])
    first = next(innocent)
    with model.generate([7, 7]) as guilty, pytest.raises(type(failure)):
        next(guilty)
    assert [first.id, *ids_of(innocent)] == expected


def test_tasks_share_steps_off_the_event_loop_and_can_be_cancelled(model, monkeypatch):
    expected, threads, run = [ids_of(sample(model, prompt)) for prompt in PROMPTS[:4]], set(), Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda *arguments: threads.add(threading.current_thread()) or run(*arguments))

    async def read(reply):
        return [token.id async for token in reply]

    async def main():
        endless = model.generate("a", stop=())
        task = asyncio.create_task(read(endless))
        await asyncio.sleep(0)
        task.cancel()
        found = await asyncio.gather(*(read(sample(model, prompt)) for prompt in PROMPTS[:4]))
        return found, task.cancelled(), endless.finish_reason

    assert asyncio.run(main()) == (expected, True, "closed")
    assert threading.main_thread() not in threads


def test_closing_the_model_ends_its_requests(model):
    reply = sample(model, PROMPTS[0])
    next(reply)
    model.close()
    for use in (lambda: next(reply), lambda: model.generate("a")):
        with pytest.raises(clika.ClikaError, match="closed") as refusal:
            use()
        assert refusal.value.code is clika.Status.FAILED_PRECONDITION
