"""One reply: its tokens, its text, and where it ends."""

import gc
import pickle
from collections import Counter

import numpy as np
import pytest
from support.language_models import CONTEXT, END, KINDS, reference_logits, write_decoder

from clika_core import ClikaError, Status
from clika_core.text import LanguageModel, Token
from clika_core.text._sampling import Sampler


def text_of(reply):
    return "".join(token.text for token in reply)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_those_of_onnx_runtime_on_the_whole_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("clika_core.text._scheduler.PROMPT_TOKENS", 16)
    with LanguageModel.open(write_decoder(tmp_path, kind), threads=1) as model:
        # The first reply crosses the length at which long_rope switches, and the last prompt lies on its other side.
        for length in (36, 60, 30):
            ids = list(range(length))
            for token in model.generate(ids, max_tokens=8, temperature=0, stop=()):
                logits = reference_logits(tmp_path / "model.onnx", ids)
                assert token.id == logits.argmax()
                assert token.logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=1e-3)
                ids.append(token.id)
            assert len(ids) == length + 8


def test_text_comes_in_whole_characters(reciter):
    model = reciter("aé日🙂b")
    assert [token.text for token in model.generate("a")] == ["", "é", "", "", "日", "", "", "", "🙂", "b"]
    assert text_of(model.generate("a", max_tokens=7)) == "é日"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (None, "bcdef", "stop"),
        ("cde", "b", "stop"),
        (["e", "cd"], "b", "stop"),
        ("cdx", "bcdef", "stop"),
        ("efg", "bcdef", "stop"),
        ("<end>", "bcdef", "stop"),
        ([ord("d")], "bc", "stop"),
        ((), "bcdef\0\0", "length"),
    ],
)
def test_a_reply_ends_before_its_stop(reciter, stop, text, reason):
    reply = reciter("abcdef").generate("a", stop=stop, max_tokens=8)
    assert (text_of(reply), reply.finish_reason) == (text, reason)


def test_the_start_of_a_stop_string_is_given_if_the_reply_ends_there(reciter):
    assert text_of(reciter("abcdef").generate("a", stop="cde", max_tokens=3)) == "bcd"


def test_a_reply_ends_with_the_context(model):
    reply = model.generate([1] * (CONTEXT - 3), stop=())
    assert (len(list(reply)), reply.finish_reason) == (3, "length")
    assert list(model.generate("a", max_tokens=0)) == []


def test_a_seed_decides_the_reply(model):
    def reply(seed):
        return list(model.generate("Hi", max_tokens=20, temperature=1.5, top_p=0.95, seed=seed, stop=()))

    assert reply(1) == reply(1) != reply(2)
    assert reply(None) != reply(None)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"temperature": 1, "top_k": 3}, [0, 2, 3, 4]),
        ({"temperature": 1, "top_p": 0.6}, [0, 0, 3, 4]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 0, 0, 1]),
        ({"temperature": 1, "repetition_penalty": 2}, [1, 2, 3, 2]),
        ({"temperature": 0, "repetition_penalty": 2}, [0, 0, 1, 0]),
        ({"temperature": 1e-300}, [0, 0, 0, 1]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, weights):
    tokens, logits = [3, 255, 256, 999], np.full(1000, -np.inf, np.float32)
    logits[tokens] = np.log([1, 2, 3, 4])
    draws = [Sampler([999], seed=0, **options).choose(logits, position) for position in range(1000)]
    counts = Counter(draws)
    assert counts.keys() == {token for token, weight in zip(tokens, weights, strict=True) if weight}
    np.testing.assert_allclose([counts[token] / 1000 for token in tokens], np.divide(weights, sum(weights)), atol=0.05)


def test_kept_tokens_hold_no_logits(model):
    tokens = list(model.generate("Hi", max_tokens=20, temperature=2, seed=0, stop=()))
    assert not any(isinstance(part, np.ndarray) for token in tokens for part in gc.get_referents(token))
    assert pickle.loads(pickle.dumps(tokens)) == tokens


@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_logprob_is_of_the_models_own_distribution(offset):
    assert Token(1, "", np.log([1, 2, 7], dtype=np.float32) + offset).logprob == pytest.approx(np.log(0.2), abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("a" * CONTEXT, {}, f"context of {CONTEXT}"),
        ([END + 4], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        ([1.5], {}, "list of token ids"),
        ("\ud800", {}, "cannot be tokenized"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"stop": [""]}, "stop"),
    ],
)
def test_a_bad_request_is_refused_at_once(model, prompt, options, cause):
    with pytest.raises(ClikaError, match=cause) as refusal:
        model.generate(prompt, **options)
    assert refusal.value.code is Status.INVALID_ARGUMENT
